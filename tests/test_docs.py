"""The code in the README and the manual runs, and the published figures are those of the committed results."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxgru
from benchmarks import report
from tests.problems import assert_close
from tests.test_modules import random_like

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page):
    """A page's blocks run in order, and hold their own assertions."""
    if "import torch" in page.read_text():
        pytest.importorskip("torch")
    exec(compile("\n".join(code_of(page)), page.name, "exec"), {"__name__": "__main__"})


def test_the_migration_page_keeps_the_results_of_a_rewritten_scan(hopper):
    """On a CPU, `accelerate` leaves the page's scan alone. Here it is traced as for a GPU, with random biases too."""
    imports, keep_your_code, *_ = code_of(ROOT / "docs/migrating.md")
    names = {"__name__": "__main__"}
    exec(imports + keep_your_code, names)
    arguments = random_like(names["variables"]), names["carry"], (names["xs"], names["reset"])
    accelerated = jax.jit(names["apply"])
    assert "jaxgru_derived" in accelerated.lower(*arguments).as_text(debug_info=True)
    assert_close(accelerated(*arguments), names["network"].apply(*arguments), 1e-5)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_the_figures_are_current(page):
    assert report.filled(page.read_text()) == page.read_text(), "Run `python -m benchmarks.report`."


@pytest.mark.parametrize("module", [jaxgru, jaxgru.nnx, jaxgru.linen, jaxgru.convert], ids=lambda m: m.__name__)
def test_every_public_name_has_an_example_and_is_in_the_manual(module):
    manual = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`.*?`", (ROOT / "docs/api.md").read_text(), re.S))))
    assert [name for name in module.__all__ if ">>>" not in getattr(module, name).__doc__ or name not in manual] == []


def test_the_import_is_quiet_and_leaves_flax_alone():
    code = "import sys, jaxgru; jaxgru.convert; print('flax' in sys.modules)"
    result = subprocess.run([sys.executable, "-W", "error", "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert (result.stdout, result.stderr) == ("False\n", "")
