"""95% confidence intervals, in points, that stay honest when nothing or almost nothing changed."""

from collections.abc import Callable
from math import sqrt

import numpy as np

Z = 1.96
RESAMPLES = 400


def paired_interval(lost: int, gained: int, rows: int) -> tuple[float, float]:
    """For the drop in accuracy between two models on the same rows (Agresti and Min: half a count in each cell)."""
    total = rows + 2
    difference = (lost - gained) / total
    half = Z * sqrt(((lost + gained + 1) / total - difference**2) / total)
    return max(-100, 100 * (difference - half)), min(100, 100 * (difference + half))


def share_interval(count: int, rows: int) -> tuple[float, float]:
    """For a share of the rows (Wilson)."""
    centre = (count + Z**2 / 2) / (rows + Z**2)
    half = Z * sqrt(count * (rows - count) / rows + Z**2 / 4) / (rows + Z**2)
    return max(0, 100 * (centre - half)), min(100, 100 * (centre + half))


def ratio_interval(parts: np.ndarray, wholes: np.ndarray) -> tuple[float, float, float]:
    """The sum of the parts over the sum of the wholes, and its bounds (the delta method). One row has no spread."""
    total = max(float(wholes.sum()), 1e-30)
    ratio = float(parts.sum()) / total
    half = Z * sqrt(np.square(parts - ratio * wholes).sum() * len(parts) / max(1, len(parts) - 1)) / total
    return 100 * ratio, 100 * (ratio - half), 100 * (ratio + half)


def bootstrap_interval(statistic: Callable[[np.ndarray], float], rows: int) -> tuple[float, float]:
    """For any statistic of the rows that it is given the numbers of: the middle 95% over seeded resamples."""
    rng = np.random.default_rng(0)
    low, high = np.percentile([statistic(rng.integers(rows, size=rows)) for _ in range(RESAMPLES)], [2.5, 97.5])
    return float(low), float(high)
