"""The code in the README and the manual runs, and the published figures are those of the committed results."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxgru
from benchmarks import report
from tests.problems import assert_close
from tests.test_modules import random_like

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
MIGRATING = ROOT / "docs/migrating.md"


def blocks_in(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def code_of(page):
    return blocks_in(page.read_text())


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page):
    """A page's blocks run in order, and hold their own assertions."""
    if "import torch" in page.read_text():
        pytest.importorskip("torch")
    exec(compile("\n".join(code_of(page)), page.name, "exec"), {"__name__": "__main__"})


def test_the_migration_page_keeps_the_results_of_a_rewritten_scan(hopper):
    """On a CPU, `accelerate` may leave the scan alone. Here it is traced as for a GPU, with random biases too."""
    imports, keep_your_code, *_ = code_of(MIGRATING)
    names = {"__name__": "__main__"}
    exec(imports + keep_your_code, names)
    arguments = random_like(names["variables"]), names["carry"], (names["xs"], names["reset"])
    accelerated = jax.jit(names["apply"])
    assert "jaxgru_derived" in accelerated.lower(*arguments).as_text(debug_info=True)
    assert_close(accelerated(*arguments), names["network"].apply(*arguments), 1e-5)


def run_example(heading, edit=lambda code: code):
    """The names that the migration page's example under this heading defines, after the page's first two blocks."""
    imports, keep_your_code, *_ = code_of(MIGRATING)
    _, section = MIGRATING.read_text().split(f"\n### {heading}\n")
    names = {"__name__": "__main__"}
    exec(imports + keep_your_code + edit(blocks_in(section)[0]), names)
    return names


def backward_launches(launches):
    return sum("backward" in name for name, *_ in launches)


def gradients(names):
    return jax.tree.leaves(names["grads"])


# For each heading: the layers in its network, and what its training gives.
TRAINING_EXAMPLES = {
    "Flax linen": (1, gradients),
    "A `TrainState`": (1, lambda names: names["state"].params),
    "Flax NNX": (1, gradients),
    "Haiku": (2, gradients),
    "Equinox": (1, gradients),
    "Keras": (2, lambda names: names["model"].get_weights()),
}


@pytest.mark.parametrize("heading", TRAINING_EXAMPLES)
def test_where_the_line_goes(heading, launches):
    """Each layer's gradient comes from a kernel's stand-in, and training gives what it gives without the line."""
    layers, outcome = TRAINING_EXAMPLES[heading]
    accelerated = outcome(run_example(heading))
    assert backward_launches(launches) == layers

    launches.clear()
    plain = outcome(run_example(heading, lambda code: code.replace("jaxgru.accelerate", "(lambda fn, strict: fn)")))
    assert backward_launches(launches) == 0
    assert_close(accelerated, plain, 1e-5)


def test_a_wrapped_apply_fn_does_nothing_for_a_loss_that_never_calls_it(launches):
    def move_the_line(code):
        code = code.replace("jaxgru.accelerate(loss_fn, strict=True)", "loss_fn")
        return code.replace("apply_fn=network.apply", "apply_fn=jaxgru.accelerate(network.apply, strict=True)")

    state = run_example("A `TrainState`", move_the_line)["state"]
    assert hasattr(state.apply_fn, "explain")
    assert (state.step, backward_launches(launches)) == (1, 0)


def test_a_saved_keras_model_needs_the_line_again(launches, tmp_path):
    names = run_example("Keras")
    names["model"].save(tmp_path / "model.keras")
    loaded = names["keras"].models.load_model(tmp_path / "model.keras")
    assert not hasattr(loaded.call, "explain")

    launches.clear()
    loaded.call = jaxgru.accelerate(loaded.call, strict=True)
    loaded.fit(names["xs"].swapaxes(0, 1), np.ones((2, 1)), verbose=0)
    assert backward_launches(launches) == 2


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
