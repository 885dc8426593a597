"""The notebooks run from top to bottom, and are committed with their plots."""

from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"


def plots(notebook):
    return sum("image/png" in out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", []))


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.name)
@pytest.mark.slow
def test_notebook(path, monkeypatch):
    nbclient, nbformat, _ = map(pytest.importorskip, ("nbclient", "nbformat", "gymnax"))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    notebook = nbformat.read(path, as_version=4)
    committed = plots(notebook)
    nbclient.execute(notebook, cwd=str(FOLDER), timeout=600)
    assert plots(notebook) == committed > 0
