"""The benchmark's contenders all compute the same thing. Nothing here depends on how long they take."""

import pytest

pytest.importorskip("torch")

from benchmarks import runner
from benchmarks.problems import Shape
from benchmarks.sections import Case


@pytest.mark.parametrize(
    "case",
    [Case(Shape("gru", 3, 8, 4, seeds=2), reset_rate=0.3), Case(Shape("lstm", 3, 8, 4), reset_rate=0.3)],
    ids=["gru", "lstm"],
)
def test_every_contender_is_exact(case):
    errors = {name: found[0].figures["error"] for name, found in runner._prepare(case).items()}
    assert errors == pytest.approx(dict.fromkeys(["jaxgru", "flax", "tuned", "torch"], 0), abs=1e-5)
