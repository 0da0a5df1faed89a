"""Which tiles of a weight stay."""

import numpy as np


def strongest(scores: np.ndarray, block: tuple[int, int], sparsity: float) -> np.ndarray:
    """The mask that keeps the blocks of highest total score. Blocks at the edges may be smaller."""
    totals = scores
    for axis, size in enumerate(block):
        totals = np.add.reduceat(totals, range(0, scores.shape[axis], size), axis) if size > 1 else totals
    kept = np.ones(totals.size, bool)
    if count := round(sparsity * totals.size):
        kept[totals.ravel().argpartition(count - 1)[:count]] = False
    return kept.reshape(totals.shape).repeat(block[0], 0).repeat(block[1], 1)[: len(scores), : scores.shape[1]]
