"""The benchmark's contenders all compute the same thing. Nothing here depends on how long they take."""

import os
from argparse import Namespace

import pytest

pytest.importorskip("torch")

from benchmarks import runner, tables
from benchmarks.__main__ import plan
from benchmarks.problems import Layer, Shape
from benchmarks.sections import CONTENDERS, PEERS, Case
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


def test_a_target_holds_for_its_contender_alone_and_a_failure_spares_the_rest(monkeypatch, capsys):
    def prepare(name):
        assert name != "xla"
        return os.environ.get("JAXGRU_TARGET")

    monkeypatch.setenv("JAXGRU_TARGET", "")
    monkeypatch.setattr(runner, "_preparer", lambda case: prepare)
    found = runner._prepare(Case(Shape("gru", 1, 1, 1), ("jaxgru@sm_89", "xla", "jaxgru")))
    assert found == {"jaxgru@sm_89": "sm_89", "jaxgru": ""}
    assert "xla failed" in capsys.readouterr().err


def test_short_calls_take_turns_and_give_their_median():
    order, times = [], {"short": [0.1, 0.4, 0.2], "also short": [0.3, 0.3, 0.9], "long": [2.0]}

    def contender(name):
        return [Prepared(lambda: order.append(name) or times[name].pop(0), {})]

    found = runner._time(Case(Shape("gru", 1, 1, 1)), {name: contender(name) for name in times})
    assert found == {"short": {"ms": 0.2}, "also short": {"ms": 0.3}, "long": {"ms": 2.0}}
    assert order == [*times, *["short", "also short"] * 2]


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


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["trains"], "the sections are"),
        (["train:12"], "the rows of train are"),
        (["train", "cudnn"], ", ".join(CONTENDERS)),
        (["train", "jaxgru@sm89"], "the targets are sm_80"),
        (["cells", "jaxgru"], "none of jaxgru can run MGU"),
    ],
)
def test_a_wrong_choice_is_refused(args, message):
    with pytest.raises(ValueError, match=message):
        planned(*args)
