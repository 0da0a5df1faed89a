"""The arithmetic of an INT8 linear layer, `y = x @ weight + bias`. A weight here has the shape (inputs, outputs).

The weight is prepared once, in two steps:

1. Smooth: where a few input channels are far larger than the rest, move part of their size into the weight.
2. Round the weight to integers, with a scale for each output.

On every call, the layer then rounds its activations too, and multiplies integers:

    x_integers = round(x * factors / x_scale)
    y = (x_integers @ integers) * x_scale * scale + bias

Dynamic INT8 measures `x_scale` for each token as it comes. Static INT8 fixes it beforehand, with `static_grid`.
`int8_graph.py` writes those two lines as ONNX operators, and `modules.py` as PyTorch modules.
"""

from typing import NamedTuple

import numpy as np

from workbench.core import Recipe
from workbench.quantize import Grid, Quantized, asymmetric_grid, recover_int8, symmetric
from workbench.quantize.calibrate import Ranges
from workbench.quantize.smooth import choose_factors

FULL_RANGE = 127
REDUCED_RANGE = 64
"""Without VNNI, x86 adds pairs of uint8 * int8 products in 16 bits. 2 * 255 * 64 fits there; 2 * 255 * 127 does not."""


class WeightGrid(NamedTuple):
    limit: int  # the largest integer that a weight may take
    axis: int | None  # the axis along which weights share a scale, or None if all do


def smoothing_factors(weights: list[np.ndarray], seen: Ranges | None, recipe: Recipe) -> np.ndarray | None:
    """Return what to multiply each input channel by, in the shape (inputs,), or None to leave them as they are.

    `weights` are those of all the layers that read this input, and `seen` is what calibration saw of it.
    """
    if seen is None or not recipe.smooth:
        return None
    grid = weight_grid(recipe)
    return choose_factors(np.hstack(weights), seen, grid.limit, grid.axis)


def quantize_weight(weight: np.ndarray, factors: np.ndarray | None, recipe: Recipe) -> Quantized:
    """Smooth a weight by `factors`, and round it. The scale has the shape (1, outputs), or (1, 1) for one in all."""
    # The activations will be multiplied by the factors, so dividing the weight by them keeps the product the same.
    if factors is not None:
        weight = weight / factors[:, None]
    return rounded(weight, recipe)


def rounded(weight: np.ndarray, recipe: Recipe) -> Quantized:
    """Return a weight's integers and scales. One that came quantized keeps its own, and is not rounded again."""
    if "unpack-quantized" in recipe.repairs:
        recovered = recover_int8(weight)
        if recovered is not None:
            return recovered
    grid = weight_grid(recipe)
    return symmetric(weight, grid.limit, grid.axis)


def weight_grid(recipe: Recipe) -> WeightGrid:
    limit = REDUCED_RANGE if recipe.reduce_range else FULL_RANGE
    axis = 0 if recipe.per_channel else None
    return WeightGrid(limit, axis)


def exceeds_reduced_range(integers: np.ndarray) -> bool:
    return bool(integers.min() < -REDUCED_RANGE or integers.max() > REDUCED_RANGE)


def static_grid(seen: Ranges, factors: np.ndarray | None, recipe: Recipe) -> Grid:
    """Return the fixed grid for activations like those `seen` in calibration, after any smoothing."""
    low, high = seen.bounds(1.0 if factors is None else factors, recipe.calibration_method)
    return asymmetric_grid(low, high)
