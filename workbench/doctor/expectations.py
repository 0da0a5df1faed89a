"""Holds a run's quality against what its recipe leads one to expect, and against what chance alone would score."""

from workbench.core import Finding, Quality, RunRecord
from workbench.tasks import TASKS

REMOVING = 3
"""Removing weights, or answering with a small model, may cost so many times what 8 bits may."""
FOUR_BITS = 5
"""Rounding weights to 4 bits with compensation may cost so many times what 8 bits may."""
NEAR = 0.1
"""A score is near chance until it has come this share of the way from chance to a perfect score."""
NEAR_ZERO = 5.0
"""The same for a metric on which chance scores about 0, in points. Hard collections give an nDCG@10 below 15."""
STARTS_AT_ZERO = ("F1", "entity F1", "Spearman", "nDCG@10", "masked accuracy", "next-token accuracy")
FEWEST_ROWS = 20
"""With fewer, a good model is near chance too often by bad luck."""


def loses_quality(run: RunRecord) -> bool:
    """Return whether the run surely loses more than quantizing to 8 bits should cost."""
    return run.quality is not None and run.quality.interval[0] > TASKS[run.job.task].scorer.tolerated(run.quality)


def loses_too_much(run: RunRecord) -> bool:
    """Return whether the run loses more than its recipe leads one to expect."""
    if not (run.quality and loses_quality(run)):
        return False
    allowed = TASKS[run.job.task].scorer.tolerated(run.quality)
    if run.recipe.changes_model or run.recipe.cascade:
        allowed *= REMOVING
    elif run.recipe.rounding == "compensated":
        allowed *= FOUR_BITS
    return run.quality.drop > allowed


def near_chance(quality: Quality) -> list[Finding]:
    """Return a warning if the original scores hardly better than guessing, or else if the run does."""
    figures = {quality.metric: (quality.figure, quality.after(0))} | quality.others
    for metric, scores in figures.items():
        if quality.chance and metric in ("accuracy", "agreement"):
            chances = quality.chance
            bounds = [chance + NEAR * (100 - chance) for chance in chances]
        elif metric in STARTS_AT_ZERO:
            chances = (0.0, 0.0)
            bounds = [NEAR_ZERO, NEAR_ZERO]
        else:
            continue
        if scores[1] < bounds[1] and (quality.rows >= FEWEST_ROWS or scores[1] == 0):
            message = f"The original's {metric} is {scores[1]:.1f}, where guessing gets about {chances[1]:.0f}. "
            message += "So this data cannot show what the run loses."
            fix = "Check that the model was trained for this data, and that the labels mean what the model's do."
            return [Finding.warning("no-signal", message, fix)]
        if scores[0] < bounds[0] <= scores[1]:
            message = f"This run is hardly better than guessing: its {metric} is {scores[0]:.1f}, "
            message += f"where guessing gets about {chances[0]:.0f} and the original {scores[1]:.1f}."
            return [Finding.warning("near-chance", message, "Do not use it. Compress the model less.")]
        break
    return []
