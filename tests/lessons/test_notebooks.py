"""Every notebook runs as it is committed, on its real models. Its solutions then run in the same kernel."""

import re
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

from workbench import lessons

FOLDER = Path(__file__).parents[2] / "notebooks"
SOLUTIONS = re.split(r"^## ", (FOLDER / "solutions" / "README.md").read_text(encoding="utf-8"), flags=re.M)


def said(cell):
    return "".join(output.get("data", {}).get("text/plain", "") for output in cell.outputs)


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path / "runtime"))
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    exercises = [cell for cell in notebook.cells if "lessons.check(" in cell.source]
    blocks = re.findall(r"```python\n(.*?)```", SOLUTIONS[int(path.name[:2])], re.S)
    notebook.cells += (solutions := [nbformat.v4.new_code_cell(block) for block in blocks])
    NotebookClient(notebook, timeout=1200, resources={"metadata": {"path": tmp_path}}).execute()
    assert all(said(cell).startswith("Not answered yet") for cell in exercises)
    assert [said(cell) for cell in solutions] == ["Right."] * len(exercises)
    assert not [cell.source for cell in notebook.cells if cell.cell_type == "code" and "error [" in said(cell)]


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("grid", (4 / 256, 0)),
        ("quantizer", lambda values, bits: (np.trunc(values * 127 / abs(values).max()), abs(values).max() / 127)),
        ("latency", np.mean),
        ("latency", np.min),
        ("smoothing", lambda x, weight, factors: (x / factors, weight / factors)),
        ("magnitude", lambda weight, share: weight * (weight > np.quantile(weight, share))),
        ("refit", lambda x, weight, kept: weight[:, kept]),
        ("softmax", lambda scores, mask: scores.softmax(-1)),
        ("rows", 4),
        ("grid", "a mistake"),
    ],
)
def test_a_wrong_answer_gets_a_hint(name, answer):
    verdict = lessons.check(name, answer)
    assert (verdict.right, "Hint: " in verdict.text) == (False, True)


def test_logarithmic_axes_show_plain_numbers():
    weight = np.random.default_rng(0).normal(size=(16, 64))
    assert "mathdefault" not in lessons.rounding(weight, 4, 1, True, False, 0) + lessons.outliers(weight, weight, 9, 0)


def test_a_slider_redraws():
    weight = np.random.default_rng(0).normal(size=(16, 64))
    box = lessons.drag(lessons.pattern, weight, sparsity=(0.5, [0.5]), height=(1, [1, 16]))
    assert "<b>0% of the" in box.children[2].value
    box.children[1].children[1].value = 16
    assert "<b>50% of the" in box.children[2].value
