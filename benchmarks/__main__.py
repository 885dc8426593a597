"""Times jaxgru beside its peers, prints a table for each section, and writes the figures as JSON."""

import argparse
import json
import os
import shlex
import sys
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the GPU's memory too.

from benchmarks import runner, tables
from benchmarks.problems import Shape
from benchmarks.sections import SECTIONS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=["train"])
    parser.add_argument("--shapes", nargs="+", type=Shape.parse, help="rows of the suite, or cell,T,B,H[,seeds]")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile at once; timings never overlap")
    parser.add_argument("--json", type=Path, default="benchmark.json")
    args = parser.parse_args()

    named = [(name, case) for name in args.sections for case in SECTIONS[name]]
    if args.shapes:
        named = [(name, SECTIONS[name][0]._replace(shape=shape)) for name in args.sections for shape in args.shapes]
    sections: dict[str, list[tables.Row]] = {name: [] for name in args.sections}
    for (name, case), figures in zip(named, runner.measure([case for _, case in named], args.jobs), strict=True):
        sections[name].append(case._asdict() | {"contenders": figures})
    command = shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]])
    args.json.write_text(json.dumps(runner.environment() | {"command": command, "sections": sections}, indent=1) + "\n")
    for name, rows in sections.items():
        print(f"\n{name}\n\n{tables.everything(rows)}")


if __name__ == "__main__":
    main()
