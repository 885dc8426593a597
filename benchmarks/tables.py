"""The figures as Markdown tables."""

from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.problems import Shape
from benchmarks.sections import PEERS

Row = dict[str, Any]  # A case's fields, with each contender's figures under "contenders".


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *lines))


def label(row: Row) -> str:
    """The shape, and whatever else differs from the suite's data."""
    notes = [f"{row['reset_rate']:.0%} resets"] * (row["reset_rate"] != 0.02)
    notes += [f"cotangents × {row['cotangent']:g}"] * (row["cotangent"] != 1)
    return ", ".join([str(Shape(*row["shape"])), *[row["dtype"]] * (row["dtype"] != "float32"), *notes])


def speedup(row: Row, peers: Sequence[str] = PEERS, of: str = "jaxgru") -> float:
    """How many times faster a contender is than the best of these peers."""
    found = row["contenders"]
    return min(found[peer]["ms"] for peer in peers if peer in found) / found[of]["ms"]


def everything(rows: list[Row]) -> str:
    formats = {"ms": ".3f", "error": ".1e", "temporary_mib": ".1f", "compile_s": ".1f"}

    def line(row: Row, name: str, figures: dict[str, float]) -> list[str]:
        ratio = f"{speedup(row, of=name):.2f}×" if name not in PEERS and set(PEERS) & set(row["contenders"]) else ""
        cells = (format(figures[key], spec) if key in figures else "" for key, spec in formats.items())
        return [label(row), name, *cells, ratio]

    lines = [line(row, *contender) for row in rows for contender in row["contenders"].items()]
    return markdown(["Shape", "Contender", "ms", "Error", "Temporary MiB", "Compile s", "vs best peer"], lines)
