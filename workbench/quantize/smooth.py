"""Tames activation outliers (SmoothQuant, Xiao et al. 2023).

A few channels of a transformer's activations are tens of times larger than the rest, and they set the one
scale that all channels share. Multiplying a channel by f and dividing its row of the weights by f changes
nothing in float, but moves part of the trouble to the weights, which have a scale for each output.
"""

import numpy as np

from workbench.quantize import TINY
from workbench.quantize.calibrate import Ranges

STRENGTHS = (0.3, 0.5, 0.7)
"""The paper's migration strength, alpha: how much of the activations' unevenness is moved to the weights."""
WORTHWHILE = 0.5
"""Smoothing costs one more pass over the activations, so it must cut the expected error to this share."""


def choose_factors(weight: np.ndarray, ranges: Ranges, limit: int, axis: int | None) -> np.ndarray | None:
    """Return a smoothing factor for each input channel, or None where smoothing would gain too little.

    `weight` has the shape (inputs, outputs). `limit` and `axis` say how it will be rounded, as for `symmetric`.
    """
    activation_peaks = np.maximum(-ranges.low, ranges.high).max(axis=0)  # (inputs,)
    # A channel that was quiet in calibration may not stay so: never amplify it past the typical one.
    activation_peaks = np.maximum(activation_peaks, np.median(activation_peaks) + TINY)

    magnitudes = np.abs(weight)
    weight_peaks = magnitudes.max(axis=1)  # (inputs,)
    weight_peaks = np.maximum(weight_peaks, 0.1 * weight_peaks.mean() + TINY)  # a row of zeros needs a factor too

    candidates = [weight_peaks ** (1 - strength) / activation_peaks**strength for strength in STRENGTHS]
    errors = [expected_error(magnitudes, ranges, factors, limit, axis) for factors in candidates]
    unsmoothed_error = expected_error(magnitudes, ranges, np.ones_like(activation_peaks), limit, axis)
    if min(errors) < WORTHWHILE * unsmoothed_error:
        best = candidates[int(np.argmin(errors))]
        return (best / np.median(best)).astype(np.float32)  # the typical channel keeps its size
    return None


def expected_error(magnitudes: np.ndarray, ranges: Ranges, factors: np.ndarray, limit: int, axis: int | None) -> float:
    """Return the squared output error from rounding both sides of a layer that is smoothed by `factors`.

    `magnitudes` are the weights' absolute values. A rounding error is taken to be spread evenly over one step, so its
    mean square is step ** 2 / 12.
    """
    outputs = magnitudes.shape[1]
    smoothed = magnitudes / factors[:, None]  # (inputs, outputs)

    # An activation's error is multiplied by the weights that it meets.
    low, high = ranges.extremes(factors)  # (texts,)
    activation_steps = (high - low) / 255
    squared_weights = np.einsum("io,io", smoothed, smoothed)  # sum(smoothed ** 2)
    from_activations = np.mean(activation_steps**2) * squared_weights

    # A weight's error is multiplied by its input. Only the variance is counted: the mean shifts all tokens alike.
    weight_steps = np.broadcast_to(smoothed.max(axis=axis) / limit, outputs)
    input_variances = (ranges.square - ranges.mean**2) * factors**2  # (inputs,)
    from_weights = np.sum(weight_steps**2) * np.sum(input_variances)
    return float(from_activations + from_weights) / 12
