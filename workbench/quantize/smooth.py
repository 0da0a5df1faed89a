"""Tames activation outliers (SmoothQuant, Xiao et al. 2023).

A few channels of a transformer's activations are tens of times larger than the rest, and they set the one
scale that all channels share. Multiplying a channel by f and dividing its row of the weights by f changes
nothing in float, but moves part of the trouble to the weights, which have a scale for each output.
"""

import numpy as np

from workbench.quantize import TINY
from workbench.quantize.calibrate import Ranges

STRENGTHS = (0.3, 0.5, 0.7)
WORTHWHILE = 0.5
"""Smoothing costs one more pass over the activations, so it must cut the expected error to this share."""


def expected_error(sizes: np.ndarray, ranges: Ranges, factors: np.ndarray, limit: int, axis: int | None) -> float:
    """Return the squared output error from rounding weights and activations, each error uniform over one step.

    `sizes` are the weights' absolute values.
    """
    low, high = ranges.extremes(factors)
    scaled = sizes / factors[:, None]
    from_activations = np.mean(((high - low) / 255) ** 2) * np.einsum("ij,ij", scaled, scaled)
    steps = np.broadcast_to(scaled.max(axis=axis) / limit, sizes.shape[1])
    from_weights = np.sum(steps**2) * np.sum((ranges.square - ranges.mean**2) * factors**2)
    return float(from_activations + from_weights) / 12


def choose_factors(weight: np.ndarray, ranges: Ranges, limit: int, axis: int | None) -> np.ndarray | None:
    """Return a smoothing factor for each input channel, or None where smoothing would gain too little."""
    peaks = np.maximum(-ranges.low, ranges.high).max(axis=0)
    # A channel that was quiet in calibration may not stay so: never amplify it past the typical one.
    peaks = np.maximum(peaks, np.median(peaks) + TINY)
    sizes = np.abs(weight)
    rows = sizes.max(axis=1)
    rows = np.maximum(rows, 0.1 * rows.mean() + TINY)
    candidates = [np.ones_like(peaks)] + [rows ** (1 - strength) / peaks**strength for strength in STRENGTHS]
    errors = [expected_error(sizes, ranges, factors, limit, axis) for factors in candidates]
    best = candidates[int(np.argmin(errors))]
    return (best / np.median(best)).astype(np.float32) if min(errors) < WORTHWHILE * errors[0] else None
