"""Each layer's weights and activations as the quantizer meets them, with the grid that they are rounded to."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from workbench.core import Histogram, Recipe, track
from workbench.graph.edit import layer_of
from workbench.graph.runtime import open_session
from workbench.inputs import Batch
from workbench.quantize import asymmetric_grid, four_bits, int4, int8, int8_graph, symmetric
from workbench.quantize.calibrate import Ranges, activations, heavy_convolutions, tap
from workbench.quantize.recipes import candidates

BINS = 96
NO_GRID = np.zeros(0)


def histogram(values: np.ndarray, grid: np.ndarray) -> Histogram:
    low = grid.min(initial=values.min())
    high = grid.max(initial=values.max())
    counts, edges = np.histogram(values, BINS, (float(low), float(high)))
    return Histogram(counts=counts.tolist(), low=edges[0], high=edges[-1], grid=grid.tolist())


def histograms(
    model: ir.Model, folder: Path, recipe: Recipe, ranges: dict[str, Ranges], batches: list[Batch], threads: int
) -> dict[str, dict[str, Histogram]]:
    """Return each layer's two histograms. Weights are in steps of their scale, which differs by channel or group."""
    convs = heavy_convolutions(model.graph)
    taps = tap(model)
    session = open_session(model, threads, folder)
    if convs:  # a convolution's activations are large
        batches = batches[:1]
    passes = [activations(session, taps, batch) for batch in batches]
    del session

    outermost = [product for product in candidates(model.graph) if product.graph is model.graph]
    groups = int8_graph.sharing_inputs(outermost) + [[conv] for conv in convs]
    found = {}
    for group in track(groups, "histograms"):
        seen = ranges.get(layer_of(group[0]))
        weights = int8_graph.read_weights(group)
        is_convolution = group[0].op_type == "Conv"
        factors = None if is_convolution else int8.smoothing_factors(list(weights.values()), seen, recipe)
        by_layer = {layer_of(product): product for product in group}
        for layer, product in by_layer.items():
            x = np.concatenate([each[layer] for each in passes])  # (tokens, inputs)
            weight = weights[product.inputs[1]]
            if is_convolution:
                weight = weight.reshape(len(weight), -1).T
            if factors is not None:
                weight = weight / factors[:, None]
                x = x * factors
            weight_in_steps, weight_levels = _in_steps(weight, recipe)
            found[layer] = {
                "weights": histogram(weight_in_steps, weight_levels),
                "activations": histogram(x, _activation_levels(x, seen, factors, recipe)),
            }
    return found


def _activation_levels(x: np.ndarray, seen: Ranges | None, factors: np.ndarray | None, recipe: Recipe) -> np.ndarray:
    """Return the 256 values that INT8 rounds these activations to, or none for another scheme."""
    if not recipe.quantize.startswith("int8"):
        return NO_GRID
    if recipe.quantize == "int8-static" and seen:
        grid = int8.static_grid(seen, factors, recipe)
    else:
        grid = asymmetric_grid(float(x.min()), float(x.max()))
    return (np.arange(256) - int(grid.zero_point)) * grid.scale


def _in_steps(weight: np.ndarray, recipe: Recipe) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights divided by their scales, and the integers that they are rounded to."""
    if recipe.quantize == "fp16":
        return weight, NO_GRID
    if recipe.quantize == "int4-weights":
        groups = int4.grouped(weight)
        return groups / four_bits(groups).scale, np.arange(-8.0, 8)
    limit, axis = int8.weight_grid(recipe)
    return weight / symmetric(weight, limit, axis).scale, np.arange(-limit, limit + 1.0)
