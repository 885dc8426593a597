"""The line of the user's code that an operation comes from."""

import contextlib
import os
import sys
from typing import Any

from jax.extend.core import JaxprEqn

_LIBRARIES = ("jax", "jaxgru", "jaxtyping", "flax", "haiku", "equinox")
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_FOLDERS_OF_OUR_SCANS = tuple(os.path.join(_PACKAGE, folder, "") for folder in ("_accelerate", "_xla"))


def _is_users(file: str) -> bool:
    folders = [folder + os.sep for name in _LIBRARIES for folder in getattr(sys.modules.get(name), "__path__", ())]
    return not file.startswith((*folders, "<frozen")) and os.path.dirname(file) != os.path.dirname(contextlib.__file__)


def line_of(eqn: JaxprEqn) -> str | None:
    """`file:line`, of the innermost call from outside JAX and its libraries."""
    frames: Any = eqn.source_info.traceback.frames if eqn.source_info.traceback else ()
    return next((f"{frame.file_name}:{frame.line_num}" for frame in frames if _is_users(frame.file_name)), None)


def _place_of(jaxpr: Any) -> str:
    """`file:line` of the function that a jaxpr was traced from, or nothing if JAX does not know."""
    return (getattr(jaxpr.debug_info, "func_src_info", None) or "").partition(" at ")[2]


def is_users_function(jaxpr: Any) -> bool:
    """A library's jitted function is traced once, so the lines in it are those of whoever called it first."""
    return bool(_place_of(jaxpr)) and _is_users(_place_of(jaxpr))


def is_our_step(jaxpr: Any) -> bool:
    """Whether a scan's body is that of one of jaxgru's own loops over time."""
    return _place_of(jaxpr).startswith(_FOLDERS_OF_OUR_SCANS)
