"""The benchmark's contenders all compute the same thing. Nothing here depends on how long they take."""

import os
from argparse import Namespace

import jax
import pytest

pytest.importorskip("torch")

from benchmarks import runner, tables
from benchmarks.__main__ import plan
from benchmarks.problems import Layer, Shape
from benchmarks.recurrences import RECURRENCES
from benchmarks.sections import CONTENDERS, PEERS, SECTIONS, Case
from benchmarks.timing import Prepared

RAGGED = Layer("ragged", 3, layers=2, bidirectional=True, ragged=True, batch_first=True)


@pytest.mark.parametrize(
    "case",
    [
        Case(Shape("gru", 3, 8, 4, seeds=2), ("jaxgru", *PEERS, "wrapped", "converted")),
        Case(Shape("lstm", 3, 8, 4), ("jaxgru", *PEERS, "wrapped", "converted")),
        Case(Shape("mgu", 3, 8, 4), ("flax", "wrapped")),
        Case(Shape("peephole", 3, 8, 4), ("flax", "wrapped")),
        Case(Shape("lstm", 9, 5, 4), ("jaxgru", "torch"), "layer", layer=RAGGED),
        Case(Shape("gru", 3, 5, 4), ("jaxgru", "torch"), "layer", layer=Layer("exact", 2, exact=True)),
    ],
    ids=lambda case: f"{case.mode}-{case.shape.cell}",
)
def test_every_contender_is_exact(case):
    prepared = runner._prepare(case._replace(reset_rate=0.3))
    errors = {name: found[0].figures["error"] for name, found in prepared.items()}
    assert errors == pytest.approx(dict.fromkeys(case.contenders, 0), abs=1e-5)
    figures = {name: {"ms": 1.0} | found[0].figures for name, found in prepared.items()}
    assert tables.everything([case._asdict() | {"contenders": figures}]).count("| 1.000 |") == len(case.contenders)


def step_errors(cell, contenders, seeds=None):
    """The errors of those contenders that can run the step, at tiny sizes."""
    case = next(case for case in SECTIONS["steps"] if case.shape.cell == cell)
    shape = Shape(cell, 9, 5, 32 if cell in ("heads", "world") else 6, seeds)
    tiny = case._replace(
        shape=shape, step=case.step._replace(features=4, projection=3), reset_rate=0.3, dtype="float32"
    )
    prepare = runner._preparer(tiny)
    return [prepare(name)[0].figures["error"] for name in contenders if tiny.admits(name)]


@pytest.mark.parametrize(("cell", "seeds"), [*((cell, None) for cell in RECURRENCES), ("projected", 2)])
def test_every_step_is_exact_as_written_and_as_a_layer(cell, seeds):
    errors = step_errors(cell, ["written", "unrolled", "jaxgru"], seeds)
    assert len(errors) == (3 if cell in ("reset-before", "projected") else 2)
    assert all(0 < error < 1e-5 for error in errors)  # With no error at all, the reference would not be in float64.


@pytest.mark.parametrize("cell", RECURRENCES)
def test_every_step_is_exact_when_wrapped(cell, monkeypatch):
    monkeypatch.setenv("JAXGRU_IMPLEMENTATION", "xla")  # By default, a CPU leaves so small a scan alone.
    assert step_errors(cell, ["wrapped"]) == pytest.approx([0], abs=1e-5)


def test_steps_are_compared_with_the_scan_as_written():
    figures = {"written": {"ms": 6.0}, "wrapped": {"ms": 0.5}}
    row = SECTIONS["steps"][0]._asdict() | {"contenders": figures}
    header, _, line = tables.step_ratios([row]).splitlines()
    assert header == "| Step (T, B, I, H) | As written / wrapped |"
    assert line == "| Reset-before GRU (128, 32, 128, 128) | 12.00× |"


def test_a_target_holds_for_its_contender_alone_and_a_failure_spares_the_rest(monkeypatch, capsys):
    def prepare(name):
        assert name != "xla"
        return os.environ.get("JAXGRU_TARGET")

    monkeypatch.setenv("JAXGRU_TARGET", "")
    monkeypatch.setattr(runner, "_preparer", lambda case: prepare)
    found = runner._prepare(Case(Shape("gru", 1, 1, 1), ("jaxgru@sm_89", "xla", "jaxgru")))
    assert found == {"jaxgru@sm_89": "sm_89", "jaxgru": ""}
    assert "xla failed" in capsys.readouterr().err


@pytest.mark.parametrize(("backend", "taking_turns", "long_ms"), [("gpu", 2, 2.0), ("cpu", 3, 3.0)])
def test_calls_bound_by_the_host_take_turns_and_give_their_median(monkeypatch, backend, taking_turns, long_ms):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    order, times = [], {"short": [0.1, 0.4, 0.2], "also short": [0.3, 0.3, 0.9], "long": [2.0, 3.0, 5.0]}

    def contender(name):
        return [Prepared(lambda: order.append(name) or times[name].pop(0), {})]

    found = runner._time(Case(Shape("gru", 1, 1, 1)), {name: contender(name) for name in times})
    assert found == {"short": {"ms": 0.2}, "also short": {"ms": 0.3}, "long": {"ms": long_ms}}
    assert order == [*times, *list(times)[:taking_turns] * 2]


def planned(sections, contenders="", also=""):
    args = Namespace(sections=sections.split(), shapes=None, contenders=contenders.split(), also=also.split())
    return [(section, case.shape.hidden, *case.contenders) for section, case in plan(args)]


def test_rows_and_contenders_are_chosen():
    assert planned("train:8,1 layers:speech", "jaxgru flax") == [
        ("train", 1024, "jaxgru", "flax"),
        ("train", 128, "jaxgru", "flax"),
        ("layers", 640, "jaxgru"),
    ]
    assert planned("layers:9", also="jaxgru@sm_89") == [("layers", 2048, "jaxgru", "torch", "jaxgru@sm_89")]
    assert planned("steps:3,leaky", "wrapped jaxgru") == [
        ("steps", 512, "wrapped", "jaxgru"),
        ("steps", 256, "wrapped"),
    ]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["trains"], "the sections are"),
        (["train:12"], "the rows of train are"),
        (["train", "cudnn"], ", ".join(CONTENDERS)),
        (["train", "jaxgru@sm89"], "the targets are sm_75"),
        (["cells", "jaxgru"], "none of jaxgru can run MGU"),
        (["steps:leaky", "jaxgru"], "none of jaxgru can run Leaky neuron"),
        (["train", "written"], "none of written can run GRU"),
    ],
)
def test_a_wrong_choice_is_refused(args, message):
    with pytest.raises(ValueError, match=message):
        planned(*args)
