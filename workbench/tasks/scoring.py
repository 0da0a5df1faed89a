"""Sums up how each example was answered into a quality, with its confidence interval."""

from collections.abc import Callable, Iterable, Sequence
from math import sqrt
from typing import NamedTuple

import numpy as np

from workbench.core import Change, Quality
from workbench.tasks.base import MAX_CHANGES, Scored

TEMPERATURE = 2.0
Metric = Callable[[np.ndarray], float]
"""From 0 to 100, or a perplexity, given a row of figures for each example."""


class RowScore(NamedTuple):
    """One example. `ours` and `theirs` are its figures for the metrics; it agrees in `same` parts `out_of` so many."""

    ours: Sequence[float]
    theirs: Sequence[float]
    same: float
    out_of: float
    divergence: float
    change: Change | None = None


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits.astype(float) - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def hellinger(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The mean squared distance, from 0 to 100. Softened, so that even a sure answer shows how sure it is."""
    return 50 * float(
        np.square(softmax(ours / TEMPERATURE) ** 0.5 - softmax(theirs / TEMPERATURE) ** 0.5).sum(-1).mean()
    )


def share(rows: np.ndarray) -> float:
    """The sum of the first figures over the sum of the second. Nothing wrong out of nothing is all right."""
    part, whole = rows[:, :2].sum(0)
    return 100 * float(part / whole) if whole else 100.0


def summarise(marks: Iterable[RowScore], metrics: dict[str, Metric], unlabelled: str = "agreement") -> Scored:
    """The first metric is the one that counts. With none, it is the agreement."""
    kept, changes, changed = [], list[Change](), 0
    for mark in marks:
        kept.append(mark[:5])
        changed += mark.change is not None
        changes += [mark.change] if mark.change and len(changes) < MAX_CHANGES else []
    ours, theirs, same, out_of, divergence = (np.array(column, float) for column in zip(*kept, strict=True))
    drop, low, high = np.clip(ratio_interval(out_of - same, out_of), 0, 100)
    figures = {name: (metric(ours), metric(theirs)) for name, metric in metrics.items()}
    name, (value, baseline), agreement = unlabelled, (None, None), 100 - drop
    if metrics:
        name = next(iter(metrics))

        def lost(rows: np.ndarray) -> float:
            after, before = metrics[name](ours[rows]), metrics[name](theirs[rows])
            return 100 * (after / before - 1) if name == "perplexity" else before - after

        value, baseline = figures.pop(name)
        drop, (low, high) = lost(np.arange(len(kept))), bootstrap_interval(lost, len(kept))
    measured = {"value": value, "baseline": baseline, "agreement": agreement, "drop": drop, "interval": (low, high)}
    counts = {"rows": len(kept), "changed": changed, "divergence": divergence.mean()}
    return Scored(Quality.model_validate({"metric": name, "others": figures} | measured | counts), changes)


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
