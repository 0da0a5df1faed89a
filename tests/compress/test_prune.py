import numpy as np
import onnx
import pytest
import torch

import workbench as wb
from workbench.compress.prune import ranking


def test_a_duplicate_unit_is_worth_nothing():
    torch.manual_seed(0)
    units = torch.randn(500, 3)
    units = torch.cat([units, units[:, :1]], dim=1)
    order = ranking.rank(ranking.damp(units.T @ units), torch.tensor([[5.0, 1.0, 2.0, 5.0]]), size=1)
    assert order[1:3] == [2, 1]


def test_lost_signal_is_what_a_refit_leaves():
    torch.manual_seed(0)
    units, weight, gradients = torch.randn(200, 6) @ torch.randn(6, 6), torch.randn(3, 6), torch.randn(200, 3)
    factor = torch.linalg.cholesky(units.T @ units)
    fitted = units[:, :4] @ torch.linalg.lstsq(units[:, :4], units @ weight.T).solution
    expected = ((units @ weight.T - fitted) * gradients).sum(1)
    lost = ranking.lost_signal(factor, weight @ factor, units, gradients)[:, 4]
    torch.testing.assert_close(lost, expected, atol=0.01, rtol=0.01)


def test_magnitude_is_honest_about_its_zeros(bench):
    dense, run = bench.run(), bench.run(wb.Recipe(prune="magnitude", sparsity=0.8))
    weights = [
        t for t in onnx.load(run.folder / "model.onnx").graph.initializer if "encoder" in t.name and len(t.dims) == 2
    ]
    assert [np.mean(onnx.numpy_helper.to_array(t) == 0) for t in weights] == pytest.approx([0.8] * 12, abs=0.001)
    assert run.size_bytes == pytest.approx(dense.size_bytes, rel=0.01)
    assert run.size.compressed_bytes < 0.75 * run.size_bytes
    assert [finding.severity for finding in run.findings if finding.code == "not-smaller"] == ["info"]


def test_structured_removes_the_weights_and_keeps_the_answers(bench):
    run = bench.run(wb.Recipe(prune="structured", sparsity=0.7))
    kept = sum(run.recipe.heads) * 4 * 16 * 64 + sum(run.recipe.neurons) * 2 * 64
    assert kept / (2 * (4 * 64 * 64 + 2 * 64 * 128)) == pytest.approx(0.3, abs=0.02)
    assert 4 * kept <= run.size.parts["attention"] + run.size.parts["feed-forward"] < 1.15 * 4 * kept
    assert run.quality.agreement > 93
