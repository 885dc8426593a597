"""The docs' tables come from the newest results, and each ratio from a single run."""

import json

import pytest

from benchmarks import report
from benchmarks.sections import SECTIONS

FIGURES = {"error": 1e-4, "temporary_mib": 8.0, "compile_s": 1.0, "acting_ms": 1.0, "final_return": 1.0}
TIMES = {"jaxgru": 1.0, report.ADA: 2.0, "wrapped": 1.25, "converted": 1.0, "xla": 8.0, "remat": 1.5}
TIMES |= {"flax": 20.0, "tuned": 8.0, "torch": 4.0, "written": 10.0, "unrolled": 5.0, report.WRAPPED_ON_ADA: 2.5}
TIMES |= {report.TURING: 3.2}


@pytest.fixture
def record(monkeypatch, tmp_path):
    """`record(date, {section: number of rows}, times)` leaves a run's JSON in an otherwise empty folder."""

    def write(date, sections, times, **more):
        def row(case):
            return case._asdict() | {"contenders": {n: FIGURES | {"ms": t} for n, t in times.items() if case.admits(n)}}

        versions = {"jaxgru": "", "jax": "", "torch": "", "cudnn": 9}
        run = {"date": date, "device": "NVIDIA H200", "command": ""} | versions | more
        rows = {name: list(map(row, SECTIONS[name][:count])) for name, count in sections.items()}
        (tmp_path / f"{9 - int(date)}.json").write_text(json.dumps(run | {"sections": rows}))

    monkeypatch.setattr(report, "RESULTS", tmp_path)
    return write


def test_every_block_is_filled_or_says_that_it_was_not_measured(record):
    assert {text for name, text in report.blocks().items() if name != "versions"} == {report.NOT_MEASURED}
    record("1", dict.fromkeys(SECTIONS), TIMES)
    record("2", {"cpu": None}, TIMES, device="cpu", cores=8)
    record("3", {"cpu": None}, TIMES | {"jaxgru": 10.0}, device="cpu", cores=2)
    blocks = report.blocks()
    assert [name for name, text in blocks.items() if report.NOT_MEASURED in text] == []
    assert blocks["headline"].startswith("On an H200, the layers train **4.0×** as fast as the best of")
    assert "On 2 CPU cores, the layers train 2.0 to 2.0× as fast as Flax" in blocks["headline_cpu"]
    on_two_cores = "10.0 | 2.00× | 0.40× | 16.00× | 8 | 8"
    assert f"| GRU (500, 2, 16) | {on_two_cores} | 1.0 | 20.00× | 4.00× |" in blocks["cpu"]
    means = "**2.0×** as fast as the best peer, and **10.0×** as fast as Flax. Measured on: H200."
    assert f"- `sm_89`. Geometric mean over 11 shapes: {means}" in blocks["cards"]
    cards = "2.000 | 2.00× | 1.0e-04 | 3.200 | 1.25× | 1.0e-04 | 8.000 | 0.50× | 1.0e-04"
    assert f"| GRU (128, 32, 128) | {cards} |" in blocks["cards"]
    assert "| GRU (128, 32, 128) | 1.250 | 16.00× | 1.25× | 1.25× | 1.00× | 1.0e-04 |" in blocks["accelerate"]
    assert "| 32 | Flax, accelerated | 419,430,400 | 16.0× |" in blocks["ppo"]
    scans = "10.00 | 5.00 | 1.250 | 8.00× | 1.0e-04 | 1.0e-04 | 4.00× | 1.0e-04"
    assert f"| Projected LSTM (128, 32, 256, 512), P = 256 | {scans} | 1.000 | 1.0e-04 |" in blocks["steps"]
    assert f"| Leaky neuron (256, 128, 128, 256) | {scans} |  |  |" in blocks["steps"]


def test_a_mean_of_some_shapes_says_so(record):
    record("1", {"train": 3}, TIMES)
    blocks = report.blocks()
    assert "**16.0×** as fast" in blocks["headline_accelerate"]
    for name in ("headline", "headline_accelerate", "train"):
        assert "mean over only 3 of the 11 shapes" in blocks[name]


def test_a_table_gives_the_command_for_its_sections_and_for_the_contenders_that_they_lack(record):
    record("1", dict.fromkeys(SECTIONS), TIMES)
    blocks = report.blocks()
    assert blocks["modes"].endswith("`python -m benchmarks --sections bfloat16 forward`")
    assert blocks["cards"].endswith("`python -m benchmarks --sections train --also jaxgru@sm_89 jaxgru@sm_75`")
    assert blocks["accelerate"].endswith("`python -m benchmarks --sections train --also wrapped converted`")


def test_the_notebook_gets_the_newest_times_under_their_contenders_names(record):
    record("1", dict.fromkeys(SECTIONS), TIMES)
    record("2", {"forward": 1}, TIMES | {"jaxgru": 0.5})
    cells = json.loads(report.filled_notebook(report.NOTEBOOK.read_text()))["cells"]
    (source,) = ("".join(cell["source"]) for cell in cells if cell["metadata"].get("tags") == ["generated"])
    names = {}
    exec(source, names)
    times = names["PUBLISHED_MS"]["Forward pass in float32, on an H200"]["GRU: 128 steps, batch 32, 128 units"]
    expected = {"jaxgru": 0.5, "Flax": 20.0, "Tuned scan": 8.0, "cuDNN": 4.0}
    assert dict(zip(names["CONTENDERS"], times, strict=True)) == expected


def test_a_row_is_replaced_only_by_a_later_one_with_all_its_contenders_and_no_variables(record):
    record("1", {"train": 3}, TIMES)
    record("2", {"train": 1}, TIMES | {"jaxgru": 0.5})
    record("3", {"train": 2}, {"jaxgru": 0.1})
    record("4", {"train": 3}, TIMES | {"jaxgru": 9.0}, variables={"JAXGRU_IMPLEMENTATION": "xla"})
    assert [row["contenders"]["jaxgru"]["ms"] for row in report.sections()["train"]] == [0.5, 1.0, 1.0]
