import numpy as np
import pytest

from workbench.core import Quality
from workbench.debugger import remedies, wording
from workbench.debugger.rounding import Rounded
from workbench.doctor.traces import Outcome
from workbench.scoring.classes import accuracy_figures
from workbench.scoring.summary import paired_interval
from workbench.tasks import TASKS


def rounded(values, low, high):
    step = (high - low) / 255
    after = np.round(values.clip(low, high) / step) * step
    return Rounded(None, values, after, low, high, step, np.mean((values < low) | (values > high)), 1.0)


def test_coarse_steps_are_blamed_even_if_a_clipped_outlier_makes_most_of_the_error():
    values = np.append(np.random.default_rng(0).normal(size=1000), 2000)
    assert "in steps of 3.9" in wording.about_rounding(rounded(values, -500, 500))
    assert "are clipped" in wording.about_rounding(rounded(values, -0.5, 0.5))


@pytest.mark.parametrize(("each_way", "is_within"), [(2, True), (4, False)])
def test_changed_answers_that_cancel_out_do_not_pass_for_no_loss(each_way, is_within):
    changed = 2 * each_way
    figures = {"metric": "accuracy", "value": 90, "baseline": 90, "drop": 0, "divergence": 1, "rows": 400}
    interval = paired_interval(each_way, each_way, 400)
    quality = Quality(**figures, changed=changed, agreement=100 - changed / 4, interval=interval)
    assert remedies.is_within(quality, 1) == is_within


@pytest.mark.parametrize(("lost", "gained", "loses"), [(40, 23, True), (14, 4, False), (30, 30, False)])
def test_a_loss_that_chance_might_explain_counts_if_many_answers_change(lost, gained, loses):
    rows = np.arange(872)
    originals, answers = rows < 800, (rows >= lost) & (rows < 800 + gained)
    figures = accuracy_figures(answers, originals, np.ones(872, bool))
    quality = Quality(**figures, rows=872, changed=lost + gained, agreement=90, divergence=1, chance=(50, 50))
    assert Outcome(10, True, quality, TASKS["text-classification"]).loses == loses
