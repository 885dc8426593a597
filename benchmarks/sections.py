"""What is measured: each section is a list of cases."""

from typing import NamedTuple

from benchmarks.problems import CPU_SUITE, SUITE, Shape

PEERS = ("flax", "tuned", "torch")


class Case(NamedTuple):
    """`mode` is "train", "forward", "act" or "ppo". The last three fields are those of `problems.draw`."""

    shape: Shape
    contenders: tuple[str, ...] = ("jaxgru", *PEERS)
    mode: str = "train"
    dtype: str = "float32"
    reset_rate: float = 0.02
    long_memory: bool = False
    cotangent: float = 1.0


def _grid() -> list[Shape]:
    """Up to 64 steps, and fewer where a sequence would pass 2**24 values."""
    sizes = [(batch, hidden) for hidden in (16, 75, 200, 384, 777, 2048) for batch in (1, 37, 300, 1500, 8192)]
    return [Shape("gru", max(4, min(64, 2**24 // (batch * hidden))), batch, hidden) for batch, hidden in sizes]


_LONG = Shape("gru", 1024, 16, 128), Shape("gru", 1024, 16, 512), Shape("lstm", 1024, 16, 256)
_TENFOLD = SUITE[1], SUITE[1]._replace(steps=1280), SUITE[1]._replace(batch=1600)

SECTIONS = {
    "train": [Case(shape, ("jaxgru", *PEERS, "xla")) for shape in SUITE],
    "bfloat16": [Case(shape, dtype="bfloat16") for shape in SUITE],
    "forward": [Case(shape, mode="forward") for shape in SUITE],
    "act": [Case(Shape("gru", 256, *size), ("jaxgru", "flax"), "act") for size in ((64, 128), (1024, 512))],
    "remat": [Case(SUITE[row], ("jaxgru", "remat", "flax")) for row in (4, 8)],
    "compile": [Case(shape, ("jaxgru", "flax")) for shape in SUITE],  # Only with one job are its times fair.
    "accuracy": [Case(shape, ("jaxgru", "flax"), reset_rate=0, long_memory=True) for shape in _LONG]
    + [Case(_LONG[0], ("jaxgru", "flax"), reset_rate=0, long_memory=True, cotangent=c) for c in (1e-8, 1e4)]
    + [Case(_LONG[0], ("jaxgru", "flax"), dtype="bfloat16", reset_rate=0, long_memory=True)],
    "scaling": [Case(shape, ("jaxgru",)) for shape in _TENFOLD]
    + [Case(SUITE[1], ("jaxgru",), reset_rate=rate) for rate in (0, 1)],
    "grid": [Case(shape, ("jaxgru", "tuned")) for shape in _grid()],
    "ppo": [Case(Shape("gru", 128, 128, 128, seeds), ("jaxgru", "flax"), "ppo") for seeds in (None, 32)],
    "cpu": [Case(shape, ("jaxgru", "flax", "torch")) for shape in CPU_SUITE],
}
