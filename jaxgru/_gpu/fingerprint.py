"""Keys for what outlives a process: the self-check's verdict, and entries in JAX's persistent compilation cache."""

import hashlib
from functools import cache
from pathlib import Path


def fingerprint(*facts: str) -> str:
    """A hash of these facts and of jaxgru's source, so that a changed jaxgru has other keys."""
    return hashlib.sha256(repr((_source_hash(), facts)).encode()).hexdigest()


@cache
def _source_hash() -> str:
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for file in sorted(package.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
