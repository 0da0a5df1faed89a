"""Sums up how each example was answered into a quality, with its confidence interval."""

from collections.abc import Callable, Iterable, Sequence
from math import sqrt
from typing import NamedTuple

import numpy as np

from workbench.core import Change, Quality
from workbench.core.measurements import WORD_ERROR_RATE
from workbench.scoring.scorer import MAX_CHANGES, Scored

TEMPERATURE = 2.0
Z = 1.96
"""The standard deviations on each side that make a 95% interval."""
RESAMPLES = 400
Metric = Callable[[np.ndarray], float]
"""A function from a row of figures for each example to a score from 0 to 100, or a perplexity."""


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
    """Return the mean squared Hellinger distance, from 0 to 100. The temperature lets confident answers differ too."""
    difference = softmax(ours / TEMPERATURE) ** 0.5 - softmax(theirs / TEMPERATURE) ** 0.5
    return 50 * float(np.square(difference).sum(-1).mean())


def share(rows: np.ndarray) -> float:
    """Return the sum of column 0 as a percentage of the sum of column 1, or 100 if that is zero."""
    part, whole = rows[:, :2].sum(0)
    return 100 * float(part / whole) if whole else 100.0


def summarise(marks: Iterable[RowScore], metrics: dict[str, Metric], unlabelled: str = "agreement") -> Scored:
    """Combine the rows' scores into a quality. The first metric is the main one; with none, agreement is used."""
    kept = []
    changes: list[Change] = []
    changed = 0
    for row, mark in enumerate(marks):
        kept.append((mark.ours, mark.theirs, mark.same, mark.out_of, mark.divergence))
        if mark.change is not None:
            changed += 1
            if len(changes) < MAX_CHANGES:
                changes.append(mark.change.model_copy(update={"row": row}))
    columns = (np.array(column, float) for column in zip(*kept, strict=True))
    ours, theirs, same, out_of, divergences = columns

    drop, low, high = np.clip(ratio_interval(out_of - same, out_of), 0, 100)
    agreement = 100 - drop
    figures = {name: (metric(ours), metric(theirs)) for name, metric in metrics.items()}
    main_metric = next(iter(metrics), unlabelled)
    value = None
    baseline = None
    if metrics:

        def lost(rows: np.ndarray) -> float:
            after = metrics[main_metric](ours[rows])
            before = metrics[main_metric](theirs[rows])
            if main_metric == "perplexity":
                return 100 * (after / before - 1)
            return after - before if main_metric == WORD_ERROR_RATE else before - after

        value, baseline = figures.pop(main_metric)
        drop = lost(np.arange(len(kept)))
        low, high = bootstrap_interval(lost, len(kept))
    quality = Quality(
        metric=main_metric,
        value=value,
        baseline=baseline,
        agreement=agreement,
        drop=drop,
        interval=(low, high),
        rows=len(kept),
        changed=changed,
        divergence=divergences.mean(),
        others=figures,
    )
    return Scored(quality, changes)


def paired_interval(lost: int, gained: int, rows: int) -> tuple[float, float]:
    """Return the 95% interval of the accuracy drop on paired rows (Agresti and Min: add half a count to each cell)."""
    total = rows + 2
    difference = (lost - gained) / total
    half = Z * sqrt(((lost + gained + 1) / total - difference**2) / total)
    return max(-100, 100 * (difference - half)), min(100, 100 * (difference + half))


def share_interval(count: int, rows: int) -> tuple[float, float]:
    """Return the 95% Wilson interval of a share of the rows, in percent."""
    centre = (count + Z**2 / 2) / (rows + Z**2)
    half = Z * sqrt(count * (rows - count) / rows + Z**2 / 4) / (rows + Z**2)
    return max(0, 100 * (centre - half)), min(100, 100 * (centre + half))


def ratio_interval(parts: np.ndarray, wholes: np.ndarray) -> tuple[float, float, float]:
    """Return sum(parts) / sum(wholes) in percent, and its 95% bounds by the delta method. One row has no spread."""
    total = max(float(wholes.sum()), 1e-30)
    ratio = float(parts.sum()) / total
    half = Z * sqrt(np.square(parts - ratio * wholes).sum() * len(parts) / max(1, len(parts) - 1)) / total
    return 100 * ratio, 100 * (ratio - half), 100 * (ratio + half)


def bootstrap_interval(statistic: Callable[[np.ndarray], float], rows: int) -> tuple[float, float]:
    """Return the 95% bootstrap interval of a statistic, which is called with the row indices of seeded resamples."""
    rng = np.random.default_rng(0)
    resampled = [statistic(rng.integers(rows, size=rows)) for _ in range(RESAMPLES)]
    low, high = np.percentile(resampled, [2.5, 97.5])
    return float(low), float(high)
