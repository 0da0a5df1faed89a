import os
import subprocess
import sys

import numpy as np
import pytest

import workbench as wb
from workbench import lessons

WEIGHT = np.random.default_rng(0).normal(size=(16, 64))


def quantizer(rounding, peak):
    return lambda values, bits: (rounding(values / (scale := peak(values) / (2 ** (bits - 1) - 1))), scale)


@pytest.mark.parametrize(
    ("name", "answer", "hint"),
    [
        ("grid", (4 / 256, 64), "255 steps"),
        ("grid", (4 / 255, 63.75), "round it"),
        ("grid", "a mistake", "two numbers"),
        ("quantizer", quantizer(np.trunc, lambda x: abs(x).max()), "cuts the fraction off"),
        ("quantizer", quantizer(np.round, np.max), "np.abs"),
        ("latency", np.mean, "slow calls"),
        ("latency", np.min, "fastest calls"),
        ("smoothing", lambda x, weight, factors: (x / factors, weight / factors), "must grow"),
        ("magnitude", lambda weight, share: weight * (weight > np.quantile(weight, share)), "absolute values"),
        ("importance", lambda x, weight: np.linalg.norm(weight, axis=0), "Use x too"),
        ("refit", lambda x, weight, kept: weight[:, kept], "old weights"),
        ("softmax", lambda scores, mask: scores.softmax(-1), "left the mask out"),
        ("padding", lambda ids, n: (np.pad(ids, (0, n - len(ids))), np.ones(n)), "all ones"),
        ("download", lambda partial, source: source.read_bytes(), "has already"),
        ("dequantizer", lambda integers, scale, zero: integers * scale, "left the zero point out"),
        ("folding", lambda weight, count: weight, "Three transposes"),
        ("rows", 4, "halve it twice"),
        ("compensation", lambda w, step, _: np.round(w / step[:, None]) * step[:, None], "plain rounding"),
        ("cache", 6 * 768 * 4, "a key and a value"),
        ("narrowing", lambda x, width: x, "all the directions"),
        ("step", lambda w, x, wanted, rate: w + rate * (x @ w.T - wanted).T @ x / len(x), "uphill"),
    ],
)
def test_the_hint_fits_the_mistake(name, answer, hint):
    verdict = lessons.check(name, answer)
    assert verdict.right is False and hint in verdict.text.partition("Hint: ")[2]


def test_a_symmetric_grid_has_a_zero_point_of_zero():
    assert "zero point 0." in lessons.rounding(WEIGHT, 4, 1, True, False, 0)
    rounded, _ = lessons.round_trip(np.array([[0.9, -0.4, 0.1, 0.5]]), bits=3)
    np.testing.assert_allclose(rounded, [[0.9, -0.3, 0, 0.6]])


def test_shares_are_the_least_squares_fit_on_the_later_inputs():
    x = WEIGHT.T[:, :5] @ WEIGHT[:5, :5]
    damped = np.vstack([x, np.sqrt(0.02 * (x.T @ x).diagonal().mean()) * np.eye(5)])
    np.testing.assert_allclose(lessons.shares(x)[1], [0, 0, *np.linalg.lstsq(damped[:, 2:], damped[:, 1])[0]])


def test_a_function_is_tried_on_the_model(open_bench, trained):
    bench = open_bench(trained, max_rows=60)
    before = f"from {bench.run().quality.baseline:.1f} to "
    assert before + before[5:-4] in lessons.try_on_model(bench, lambda weight: weight, "*.layer.*").text
    ruined = lessons.try_on_model(bench, lambda weight, x: 0 * weight * x[0], "classifier", tokens=50).text
    assert before in ruined and before + before[5:-4] not in ruined
    assert "Not answered" in lessons.try_on_model(bench, lambda weight: None, "*").text
    assert "ZeroDivisionError" in lessons.try_on_model(bench, lambda weight: 1 / 0, "*").text


def test_a_card_leads_with_its_cure_and_its_code_runs_when_pasted(bench):
    repair = wb.Repair(label="Use FP16", changes={"quantize": "fp16"})
    run = bench.run().with_findings(wb.Finding.warning("not-smaller", "The cause.", "The cure.", repairs=(repair,)))
    card = run._repr_html_()
    assert card.index("The cure.") < card.index("The cause.") < card.index("The export matches")
    exec(repr(run).partition("Use FP16: ")[2].splitlines()[0], {})
    assert bench.runs[-1].recipe.quantize == "fp16"
    assert wb.Recipe(repairs=("inline-functions",)).label == "inline-functions"


def test_logarithmic_axes_show_plain_numbers():
    assert "mathdefault" not in lessons.rounding(WEIGHT, 4, 1, True, False, 0) + lessons.outliers(WEIGHT, WEIGHT, 9, 0)


def test_a_slider_redraws():
    box = lessons.drag(lessons.pattern, WEIGHT, sparsity=(0.5, [0.5]), height=(1, [1, 16]))
    assert "<b>0% of the" in box.children[2].value
    box.children[1].children[1].value = 16
    assert "<b>50% of the" in box.children[2].value


def test_on_a_small_machine_the_kernel_draws_without_loading_matplotlib(tmp_path):
    code = "import sys, numpy; from workbench import lessons; print(lessons.calls(numpy.arange(9.0), 0, 3))\n"
    code += "assert 'matplotlib' not in sys.modules"
    small = os.environ | {"MEM_LIMIT": str(2**31), "HOME": str(tmp_path)}
    assert "median 1.00, least 0.00.</b><svg" in subprocess.check_output(
        [sys.executable, "-c", code], env=small, text=True
    )
