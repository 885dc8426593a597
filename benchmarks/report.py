"""Publishes the JSON in `benchmarks/results`: `python -m benchmarks.report`.

It writes the tables and the chart in the docs, and the cell of published times in the speed notebook.
"""

import json
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from benchmarks.floors import floor_ms
from benchmarks.problems import Layer, Shape
from benchmarks.sections import PEERS, SECTIONS, Case
from benchmarks.tables import Row, label, markdown, speedup

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
PAGES = (ROOT / "README.md", ROOT / "docs/performance.md")
NOTEBOOK = ROOT / "notebooks/speed.ipynb"

NAMES = {"jaxgru": "jaxgru", "flax": "Flax", "tuned": "Tuned scan", "torch": "cuDNN"}  # The contenders' titles
ADA = "jaxgru@sm_89"
TURING = "jaxgru@sm_75"
WRAPPED_ON_ADA = "wrapped@sm_89"
TWO_CORES = "2 CPU cores"
EIGHT_CORES = "8 CPU cores"
NOT_MEASURED = "Not measured."

Run = dict[str, Any]  # The JSON that one `python -m benchmarks` wrote.


def runs() -> list[Run]:
    """The stored runs, the oldest first."""
    found = (json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json")))
    return sorted(found, key=lambda run: run.get("date", ""))


def _card_of(run: Run) -> str:
    """The device's short name, such as "H200" or "8 CPU cores"."""
    if run["device"] == "cpu":
        return f"{run['cores']} CPU cores"
    return re.sub(r"^NVIDIA (\w+).*", r"\1", run["device"])


def newest(section: str, *contenders: str, on: str | None = None) -> list[Row]:
    """The newest measurement of each case in the section that has all these contenders, `on` one device or on any.

    Each row gains its `card`, and its case's `number` in the section. Runs with a `JAXGRU_` variable set do not count.
    """
    by_label = {}
    for run in runs():
        if run.get("variables") or on not in (None, _card_of(run)):
            continue
        for row in run["sections"].get(section, ()):
            if set(contenders) <= set(row["contenders"]):
                by_label[label(row)] = row | {"card": _card_of(run)}
    labels = [label(case._asdict()) for case in SECTIONS[section]]
    return [by_label[name] | {"number": number} for number, name in enumerate(labels) if name in by_label]


def sections() -> dict[str, list[Row]]:
    """The newest rows of the sections in which jaxgru and all its peers run."""
    return {name: newest(name, *NAMES) for name in ("train", "bfloat16", "forward")}


def card(rows: list[Row]) -> str:
    """The cards that these rows were measured on."""
    return " and ".join(dict.fromkeys(row["card"] for row in rows))


Column = tuple[str, Callable[[Row], str]]  # A title, and the function that gives a row's cell.


def _figure(title: str, contender: str, key: str = "ms", spec: str = ".2f") -> Column:
    return title, lambda row: format(row["contenders"][contender][key], spec)


def _error(contender: str = "jaxgru", title: str = "Error") -> Column:
    return _figure(title, contender, "error", ".1e")


def _memory(title: str, contender: str) -> Column:
    return _figure(f"{title} MiB", contender, "temporary_mib", ".0f")


def _speedup(title: str = "vs best peer", peers: Sequence[str] = PEERS, of: str = "jaxgru") -> Column:
    return title, lambda row: f"{speedup(row, peers, of):.2f}×"


def _share(title: str, key: str, of: str, to: str = "jaxgru") -> Column:
    """One contender's figure as a multiple of another's."""

    def cell(row: Row) -> str:
        contenders = row["contenders"]
        return f"{contenders[of][key] / contenders[to][key]:.2f}×"

    return title, cell


def _per_step(title: str, contender: str) -> Column:
    def cell(row: Row) -> str:
        microseconds = 1e3 * row["contenders"][contender]["ms"]
        return f"{microseconds / Shape(*row['shape']).steps:.1f}"

    return title, cell


def _over_the_floor(row: Row) -> str:
    floor = floor_ms(Shape(*row["shape"]), row["card"])
    return f"{row['contenders']['jaxgru']['ms'] / floor:.1f}×"


def _mean(rows: list[Row], peers: Sequence[str] = PEERS, of: str = "jaxgru") -> str:
    return f"**{statistics.geometric_mean(speedup(row, peers, of) for row in rows):.1f}×**"


def _shapes_in(rows: list[Row]) -> str:
    """How many of the suite's shapes a mean covers."""
    shapes = len(SECTIONS["train"])
    if len(rows) < shapes:
        return f"only {len(rows)} of the {shapes} shapes"
    return f"{shapes} shapes"


def _means(rows: list[Row], of: str = "jaxgru") -> str:
    over_best = _mean(rows, PEERS, of)
    over_flax = _mean(rows, ["flax"], of)
    heading = f"Geometric mean over {_shapes_in(rows)}"
    return f"{heading}: {over_best} as fast as the best peer, and {over_flax} as fast as Flax."


class Part(NamedTuple):
    """Adjacent columns of a table. In each row, these columns come from one run that has all the `contenders`.

    `averaged` is the contender whose mean speed-up stands under the table, if any. `on` admits only the runs of one
    device.
    """

    title: str
    section: str
    contenders: Sequence[str]
    columns: Sequence[Column]
    averaged: str | None = None
    on: str | None = None


def _beside_peers(title: str, section: str, of: str = "jaxgru") -> Part:
    columns = (_figure(f"{title} ms", of, spec=".3f"), _speedup(of=of), _error(of))
    return Part(title, section, (of, *PEERS), columns, of)


def _beside_flax(title: str, section: str, *columns: Column) -> Part:
    return Part(title, section, ("jaxgru", "flax"), columns)


_VS_FLAX = _speedup("vs Flax", ["flax"])
_FLAX_ERROR = _error("flax", "Flax's error")
_OUR_MEMORY = _memory("jaxgru", "jaxgru")
_MEMORY = (_OUR_MEMORY, _memory("Flax", "flax"))
_TRAIN = (
    _figure("jaxgru ms", "jaxgru", spec=".3f"),
    *(_figure(f"{NAMES[peer]} ms", peer) for peer in PEERS),
    _speedup(),
    _VS_FLAX,
    ("Time / floor", _over_the_floor),
    _error(),
    _FLAX_ERROR,
)
_LAYERS = (
    ("Options", lambda row: Layer(*row["layer"]).options),
    _figure("jaxgru ms", "jaxgru"),
    _error(),
)
_CUDNN = _figure("cuDNN ms", "torch"), _error("torch", "cuDNN's error"), _speedup("vs cuDNN")
_WRAPPED = _figure("Accelerated ms", "wrapped", spec=".3f"), _speedup("vs Flax", ["flax"], "wrapped")
_ACCELERATE = (
    *_WRAPPED,
    _share("Time / layer's", "ms", "wrapped"),
    _share("Time / converted layer's", "ms", "wrapped", "converted"),
    _share("Memory / layer's", "temporary_mib", "wrapped"),
    _error("wrapped"),
)
_STEP_SCANS = (
    _figure("As written ms", "written"),
    _figure("`unroll=8` ms", "unrolled"),
    _figure("Accelerated ms", "wrapped", spec=".3f"),
    _speedup("vs as written", ["written"], "wrapped"),
    _error("wrapped"),
    _error("written", "Error as written"),
)
_STEP_ON_ADA = (_speedup("`sm_89` vs as written", ["written"], WRAPPED_ON_ADA), _error(WRAPPED_ON_ADA, "Its error"))
_STEP_LAYER = (_figure("Layer ms", "jaxgru", spec=".3f"), _error("jaxgru", "Layer's error"))
_COMPILE = [_figure(f"{NAMES[name]}, s to compile", name, "compile_s", ".1f") for name in ("jaxgru", "flax")]
_REMAT = (
    _share("Time with `remat` / default", "ms", "remat"),
    _memory("`remat`", "remat"),
    _memory("Default", "jaxgru"),
)
_VS_PYTORCH = _speedup("vs PyTorch", ["torch"])
_ON_TWO_CORES = (
    _figure("Two cores, ms", "jaxgru", spec=".1f"),
    _VS_FLAX,
    _VS_PYTORCH,
    _speedup("Accelerated vs Flax", ["flax"], "wrapped"),
    *_MEMORY,
)
_ON_EIGHT_CORES = (_figure("Eight cores, ms", "jaxgru", spec=".1f"), _VS_FLAX, _VS_PYTORCH)

TABLES = {
    "train": [Part("", "train", tuple(NAMES), _TRAIN, "jaxgru")],
    "cards": [
        _beside_peers("`sm_89`", "train", ADA),
        _beside_peers("`sm_75`", "train", TURING),
        _beside_peers('`"xla"`', "train", "xla"),
    ],
    "modes": [_beside_peers("bfloat16", "bfloat16"), _beside_peers("Forward", "forward")],
    "layers": [
        Part("jaxgru", "layers", ("jaxgru",), _LAYERS),
        Part("cuDNN", "layers", ("jaxgru", "torch"), _CUDNN),
        Part("`sm_89`", "layers", (ADA, "torch"), [_speedup("`sm_89` vs cuDNN", of=ADA)]),
    ],
    "accelerate": [Part("", "train", ("wrapped", "jaxgru", "converted", "flax"), _ACCELERATE)],
    "cells": [Part("", "cells", ("wrapped", "flax"), (*_WRAPPED, _error("wrapped")))],
    "steps": [
        Part("Scans", "steps", ("written", "unrolled", "wrapped"), _STEP_SCANS),
        Part("`sm_89`", "steps", ("written", WRAPPED_ON_ADA), _STEP_ON_ADA),
        Part("Layers", "steps", ("jaxgru",), _STEP_LAYER),
    ],
    "costs": [_beside_flax("Memory", "train", *_MEMORY), _beside_flax("Compiling", "compile", *_COMPILE)],
    "remat": [Part("", "remat", ("jaxgru", "remat"), _REMAT)],
    "scaling": [Part("", "scaling", ("jaxgru",), (_figure("ms", "jaxgru", spec=".3f"), _OUR_MEMORY))],
    "act": [_beside_flax("", "act", _per_step("jaxgru µs", "jaxgru"), _per_step("Flax µs", "flax"), _VS_FLAX)],
    "accuracy": [_beside_flax("", "accuracy", _error(), _FLAX_ERROR)],
    "cpu": [
        Part("The left part", "cpu", ("jaxgru", "flax", "torch", "wrapped"), _ON_TWO_CORES, on=TWO_CORES),
        Part("The right part", "cpu", ("jaxgru", "flax", "torch"), _ON_EIGHT_CORES, on=EIGHT_CORES),
    ],
}


def _label_heading(case: Case) -> str:
    if case.layer:
        return "Layer (T, B, I, H)"
    if case.step:
        return "Step (T, B, I, H)"
    return "Shape (T, B, H)"


def _table(parts: list[Part]) -> str:
    """The parts side by side. Their sections list the same shapes in the same order."""
    rows_of_parts = [newest(part.section, *part.contenders, on=part.on) for part in parts]
    if not any(rows_of_parts):
        return NOT_MEASURED
    # The labels of the section "bfloat16" name that dtype, which would be wrong for the parts beside it.
    cases = SECTIONS["train" if parts[0].section == "bfloat16" else parts[0].section]
    header = [_label_heading(cases[0])]
    cells: list[list[str]] = [[] for _ in cases]
    for part, rows in zip(parts, rows_of_parts, strict=True):
        if not rows:
            continue
        header += [title for title, _ in part.columns]
        by_number = {row["number"]: row for row in rows}
        for number, line in enumerate(cells):
            row = by_number.get(number)
            line.extend("" if row is None else cell(row) for _, cell in part.columns)
    lines = [[label(case._asdict()), *line] for case, line in zip(cases, cells, strict=True) if any(line)]

    notes = [_note(part, rows) for part, rows in zip(parts, rows_of_parts, strict=True)]
    if len(set(notes)) > 1:
        notes = [f"- {part.title}. {note}" for part, note in zip(parts, notes, strict=True)]
    return "\n".join([markdown(header, lines), "", *dict.fromkeys(notes)])


def _command(parts: Sequence[Part]) -> str:
    """The command that measures these parts of a table."""
    section_names = dict.fromkeys(part.section for part in parts)
    further: dict[str, None] = {}
    for part in parts:
        by_default = {name for case in SECTIONS[part.section] for name in case.contenders}
        further |= dict.fromkeys(name for name in part.contenders if name not in by_default)
    also = ["--also", *further] if further else []
    return " ".join(["python -m benchmarks --sections", *section_names, *also])


def _with_command(text: str, parts: Sequence[Part]) -> str:
    if text == NOT_MEASURED:
        return text
    return f"{text}\n\nTo repeat: `{_command(parts)}`"


def _note(part: Part, rows: list[Row]) -> str:
    """What stands under a table about one of its parts."""

    def means(rows: list[Row]) -> str:
        return f"{_means(rows, part.averaged)} " if part.averaged else ""

    return _with_card(rows, means)


def _with_card(rows: list[Row], write: Callable[[list[Row]], str]) -> str:
    """`write(rows)` and then the card that the rows were measured on, if there are any rows."""
    if not rows:
        return NOT_MEASURED
    return f"{write(rows)}Measured on: {card(rows)}."


def _grid(rows: list[Row]) -> str:
    """The speed-ups, with a line for each hidden size and a column for each batch size."""
    cells = {}
    for row in rows:
        shape = Shape(*row["shape"])
        cells[shape.batch, shape.hidden] = f"{speedup(row):.1f}×"
    batches = sorted({batch for batch, _ in cells})
    hidden_sizes = sorted({hidden for _, hidden in cells})
    header = ["", *(f"B = {batch}" for batch in batches)]
    lines = [[f"H = {hidden}", *(cells.get((batch, hidden), "") for batch in batches)] for hidden in hidden_sizes]
    worst = max(row["contenders"]["jaxgru"]["error"] for row in rows)
    return f"{markdown(header, lines)}\n\nThe largest error is {worst:.1e}. "


def _ppo(rows: list[Row]) -> str:
    titles = NAMES | {"wrapped": "Flax, accelerated", ADA: "jaxgru under `sm_89`"}

    def line(row: Row, name: str) -> list[str]:
        shape = Shape(*row["shape"])
        figures = row["contenders"][name]
        seeds = shape.seeds or 1
        steps_per_second = 1e3 * seeds * shape.steps * shape.batch / figures["ms"]
        return [
            str(seeds),
            titles.get(name, name),
            f"{steps_per_second:,.0f}",
            f"{speedup(row, ['flax'], name):.1f}×",
            f"{figures['ms']:.1f}",
            f"{figures['acting_ms']:.1f}",
            f"{figures['final_return']:.3f}",
        ]

    header = ["Seeds", "Layer", "Steps a second", "vs Flax", "Update ms", "Acting ms", "Final return"]
    lines = [line(row, name) for row in rows for name in row["contenders"]]
    return markdown(header, lines) + "\n\n"


def _versions() -> str:
    """A line for each device and set of libraries in the stored runs."""
    lines = [(_card_of(run), run["jaxgru"], run["jax"], run["torch"], str(run["cudnn"] or "")) for run in runs()]
    return markdown(["Device", "jaxgru", "jax", "PyTorch", "cuDNN"], dict.fromkeys(lines))


def _headline(rows: list[Row]) -> str:
    return (
        f"On an {card(rows)}, the layers train {_mean(rows)} as fast as the best of cuDNN, Flax and a tuned scan\n"
        f"(geometric mean over {_shapes_in(rows)})."
    )


def _headline_accelerate(rows: list[Row]) -> str:
    mean = _mean(rows, ["flax"], "wrapped")
    return (
        f"On an {card(rows)}, that line makes Flax's GRU and LSTM cells train {mean} as fast\n"
        f"(geometric mean over {_shapes_in(rows)})."
    )


def _headline_cpu(rows: list[Row]) -> str:
    speedups = [speedup(row, ["flax"]) for row in rows]
    span = f"{min(speedups):.1f} to {max(speedups):.1f}×"
    mean = _mean(rows, ["flax"])
    return f"On {card(rows)}, the layers train {span} as fast as Flax, and {mean} in geometric mean."


def _if_measured(rows: list[Row], write: Callable[[list[Row]], str]) -> str:
    return write(rows) if rows else NOT_MEASURED


def blocks() -> dict[str, str]:
    """The text for each `<!-- generated: name -->` block in the pages."""
    grid = _with_card(newest("grid", "jaxgru", "tuned"), _grid)
    ppo = _with_card(newest("ppo", "jaxgru", "flax"), _ppo)
    return {
        "headline": _if_measured(newest("train", *NAMES), _headline),
        "headline_accelerate": _if_measured(newest("train", "wrapped", "flax"), _headline_accelerate),
        "headline_cpu": _if_measured(newest("cpu", "jaxgru", "flax", on=TWO_CORES), _headline_cpu),
        "versions": _versions(),
        "grid": _with_command(grid, [Part("", "grid", (), ())]),
        "ppo": _with_command(ppo, [Part("", "ppo", (ADA,), ())]),
        **{name: _with_command(_table(parts), parts) for name, parts in TABLES.items()},
    }


def filled(page: str) -> str:
    """A page's text with each of its generated blocks written anew."""
    texts = blocks()

    def fill(match: re.Match[str]) -> str:
        return f"{match['start']}\n{texts[match['name']]}\n\n{match['end']}"

    pattern = r"(?P<start><!-- generated: (?P<name>\w+) -->\n).*?(?P<end><!-- end -->)"
    return re.sub(pattern, fill, page, flags=re.DOTALL)


def _in_words(shape: Shape) -> str:
    """A shape's label in a chart, which has no room to explain (T, B, H)."""
    layers = f"{shape.seeds} {shape.title}s" if shape.seeds else shape.title
    return f"{layers}: {shape.steps} steps, batch {shape.batch}, {shape.hidden} units"


def _published_cell() -> str:
    """The source of the speed notebook's cell of times. With that cell, the notebook needs no file from here."""
    titles = {"train": "Training in float32", "bfloat16": "Training in 16 bits", "forward": "Forward pass in float32"}
    lines = [
        "# `python -m benchmarks.report` writes this cell from benchmarks/results.",
        f"CONTENDERS = {json.dumps(list(NAMES.values()))}",
        "PUBLISHED_MS = {",
    ]
    for name, rows in sections().items():
        lines.append(f'    "{titles[name]}, on an {card(rows)}": {{')
        for row in rows:
            times = [round(row["contenders"][contender]["ms"], 5) for contender in NAMES]
            lines.append(f'        "{_in_words(Shape(*row["shape"]))}": {times},')
        lines.append("    },")
    return "\n".join([*lines, "}"])


def filled_notebook(text: str) -> str:
    """The speed notebook's JSON, with the cell that is tagged "generated" written anew."""
    notebook = json.loads(text)
    (cell,) = (cell for cell in notebook["cells"] if "generated" in cell["metadata"].get("tags", ()))
    cell["source"] = _published_cell().splitlines(keepends=True)
    return json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"


def chart(axes: "Axes", rows: list[Row]) -> None:
    """Each contender's time on each row, on a logarithmic scale."""
    for (name, title), marker in zip(NAMES.items(), "osD^", strict=True):
        times = [row["contenders"][name]["ms"] for row in rows]
        axes.plot(times, range(len(rows)), marker, label=title)
    for height, row in enumerate(rows):
        place = (row["contenders"]["jaxgru"]["ms"], height)
        axes.annotate(f"{speedup(row):.1f}×", place, (-7, 0), textcoords="offset points", ha="right", va="center")
    axes.set_yticks(range(len(rows)), [_in_words(Shape(*row["shape"])) for row in rows])
    axes.set(
        xscale="log", xlabel="milliseconds (less is better)\nLabels: jaxgru's speed-up over the fastest of the others"
    )
    axes.set_xlim(left=axes.get_xlim()[0] / 2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)


def main() -> None:
    from matplotlib.figure import Figure

    for page in PAGES:
        page.write_text(filled(page.read_text()))
    NOTEBOOK.write_text(filled_notebook(NOTEBOOK.read_text()))
    rows = newest("train", *NAMES)
    figure = Figure(figsize=(9, 3.7), layout="constrained")
    figure.suptitle(f"Forward and backward pass of one layer, in float32 on an {card(rows)}")
    chart(figure.add_subplot(), rows)
    figure.savefig(ROOT / "docs/speed.png", dpi=100)


if __name__ == "__main__":
    main()
