"""Rounds weights to 4 bits so that the layer's outputs move least (GPTQ, Frantar et al. 2022).

A layer's inputs are correlated. So when one input's weights have been rounded, the weights of the inputs that are still
unrounded can be moved to make up for most of the error. This is pruning's refit again, with "round" in place of
"remove", and it needs the same Gram matrix, H = mean(x x^T). Weights here are outputs by inputs.
"""

import numpy as np
import scipy.linalg

GROUP = 32
"""So many neighbouring weights of one output share a scale."""
RANGES = np.linspace(6.8, 9.6, 8, dtype=np.float32)
"""The levels that a group's largest weight is tried at. Past 8 it is clipped, and the others get a finer grid."""
BATCH = 32


def best_scales(weight: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """Return the scale of each group that gives the least error, where each input counts by its `importance`."""
    spare = (0, -weight.shape[1] % GROUP)
    groups = np.ascontiguousarray(np.pad(weight.T, (spare, (0, 0)))).reshape(-1, GROUP, len(weight))
    counts = np.pad(importance, spare).reshape(-1, GROUP, 1)
    weighted = counts * groups
    low = groups.min(1)
    high = groups.max(1)
    extreme = np.where(-low > high, low, high)
    best = np.ones_like(extreme)
    most = np.zeros_like(extreme)
    for level in RANGES:
        levels = np.rint(groups * (-level / np.where(extreme == 0, 1, extreme))[:, None]).clip(-8, 7)
        along = np.einsum("gio,gio->go", levels, weighted)
        size = np.einsum("gio,gio->go", levels, levels * counts)
        scale = along / np.maximum(size, 1e-30)  # the least-squares scale, which lowers the error by scale * along
        best = np.where(scale * along > most, scale, best)
        most = np.maximum(scale * along, most)
    stored = best.T.clip(-65504, 65504).astype(np.float16)
    return np.where(stored == 0, np.float16(6e-8), stored)


def round_and_compensate(weight: np.ndarray, steps: np.ndarray, gram: np.ndarray) -> np.ndarray:
    """Return integers from -8 to 7 that stand for the weights when multiplied by `steps`.

    The most active inputs go first, while many others are left to make up for them. Row i of `passing` says how
    much of input i's error goes to each later input. It is the Cholesky factor of the inverse of H.
    """
    order = np.argsort(-gram.diagonal(), kind="stable")
    factor = scipy.linalg.cholesky(gram[np.ix_(order[::-1], order[::-1])], lower=True)
    passing = scipy.linalg.lapack.get_lapack_funcs("trtri", [factor])(factor, lower=True)[0][::-1, ::-1]
    passing = (passing / passing.diagonal()[:, None]).astype(np.float32)
    left = weight.T[order]
    steps = steps.T[order]
    levels = np.empty_like(left)
    errors = np.empty((BATCH, len(weight)), np.float32)
    for start in range(0, len(left), BATCH):  # errors reach the distant inputs a batch at a time, as one product
        end = min(start + BATCH, len(left))
        for at in range(start, end):
            column = left[at] - passing[start:at, at] @ errors[: at - start]
            levels[at] = np.rint(column / steps[at]).clip(-8, 7)
            errors[at - start] = column - levels[at] * steps[at]
        left[end:] -= passing[start:end, end:].T @ errors[: end - start]
    return levels[np.argsort(order)].T.astype(np.int8)


def compensated(weight: np.ndarray, gram: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the integers, each group's scale, and the mean squared error that is left in each output."""
    scales = best_scales(weight, gram.diagonal())
    steps = scales.astype(np.float32).repeat(GROUP, 1)[:, : weight.shape[1]]
    levels = round_and_compensate(weight, steps, gram)
    error = weight - levels * steps
    return levels, scales, np.einsum("oi,oi->o", error @ gram, error)
