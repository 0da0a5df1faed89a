"""Pruning: the weights that matter least are removed, and those that stay are refitted to make up for them.

This file holds the choice of which weights become zeros, as pure functions on arrays. `ranking.py` holds the
mathematics of choosing whole heads and neurons, and of refitting. The other files apply those to a model.
"""

import numpy as np


def zero_smallest(weights: np.ndarray, sparsity: float) -> None:
    """Set this share of the weights to zero, in place, the smallest in absolute value first."""
    count = round(sparsity * weights.size)
    if count:
        weights.flat[np.abs(weights).ravel().argpartition(count - 1)[:count]] = 0


def strongest(scores: np.ndarray, block: tuple[int, int], sparsity: float) -> np.ndarray:
    """Return the mask that keeps the blocks of highest total score. Blocks at the edges may be smaller."""
    totals = scores
    for axis, size in enumerate(block):
        totals = np.add.reduceat(totals, range(0, scores.shape[axis], size), axis) if size > 1 else totals
    kept = np.ones(totals.size, bool)
    count = round(sparsity * totals.size)
    if count:
        kept[totals.ravel().argpartition(count - 1)[:count]] = False
    return kept.reshape(totals.shape).repeat(block[0], 0).repeat(block[1], 1)[: len(scores), : scores.shape[1]]
