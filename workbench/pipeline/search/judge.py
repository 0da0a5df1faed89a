"""Judges trials without rewarding luck.

A trial's own drop rests on the few answers that changed, so among several like trials the best score is mostly
the luckiest. Its divergence rests on every example and is steady. So all trials together give one exchange rate
from divergence to points, and each is judged by its divergence at that rate.
"""

import math
from collections.abc import Sequence

from workbench.core import Quality

SPARSITY_STEP = 0.02
MAX_SPARSITY = 0.94
DOUBLING = 0.11
"""Until two trials have measured it, the loss is taken to double with this much more sparsity."""
QUERY_MARGIN = 1.25
"""A drop that rests on judged queries counts so many times, since a hundred of them leave it uncertain by a point."""


def estimates(qualities: Sequence[Quality], answers_per_row: int = 1) -> list[float]:
    if not qualities:
        return []
    # One lost answer is added, so that seeing none in few rows does not pass for losing none.
    lost = max(0.0, sum(quality.drop for quality in qualities)) + 100 * qualities[0].point / (
        qualities[0].rows * answers_per_row
    )
    rate = lost / max(sum(quality.divergence for quality in qualities), 1e-3)
    # Nothing says that the user's own metric follows the divergence, so there the measured drop counts in full.
    return [rounded(max(rate * x.divergence, x.drop if x.own else x.interval[0]), x) for x in qualities]


def rounded(drop: float, quality: Quality) -> float:
    return round(drop, 2 if quality.point == 1 else 4)


def points(budget: float) -> str:
    return "1 point" if budget == 1 else f"{budget:g} points"


def next_sparsity(drops: dict[float, float], max_drop: float) -> float | None:
    """Return the sparsity at which the trials so far should just meet the budget, or None if no step is left."""
    low = max((sparsity for sparsity, drop in drops.items() if drop <= max_drop), default=0.0)
    high = min((sparsity for sparsity in drops if sparsity > low), default=MAX_SPARSITY + SPARSITY_STEP)
    logs = {sparsity: math.log2(max(drop, 1e-4, max_drop / 100)) for sparsity, drop in drops.items()}
    goal = math.log2(max(max_drop, 1e-4))
    if low in logs and high in logs and logs[high] > logs[low]:
        guess = low + (high - low) * (goal - logs[low]) / (logs[high] - logs[low])
    else:
        known = low if low in logs else high
        guess = known + DOUBLING * (goal - logs[known])
        higher = max(drops)
        if low not in logs and drops[higher] > drops[high]:  # some losses fall far more slowly than that
            guess = min(guess, high - (higher - high) * (drops[high] - max_drop) / (drops[higher] - drops[high]))
    guess = min(max(math.floor(guess / SPARSITY_STEP) * SPARSITY_STEP, low + SPARSITY_STEP), high - SPARSITY_STEP)
    return round(guess, 2) if round(high - low, 2) > SPARSITY_STEP else None
