"""Each layer's weights and activations as the quantizer meets them, with the grid that they are rounded to."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from workbench.core import Histogram, Recipe, track
from workbench.graph.edit import layer_of, read
from workbench.graph.runtime import open_session
from workbench.inputs import Batch
from workbench.quantize import asymmetric_grid, four_bits, int4, int8, symmetric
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
    passes = [activations(session, taps, batch) for batch in batches[: 1 if convs else None]]
    del session
    outermost = [product for product in candidates(model.graph) if product.graph is model.graph]
    found = {}
    groups = int8.sharing_inputs(outermost) + [[x] for x in convs]
    for group in track(groups, "histograms"):
        seen = ranges.get(layer_of(group[0]))
        factors = None if group[0].op_type == "Conv" else int8.factors_for(group, recipe, seen)
        for layer, product in {layer_of(product): product for product in group}.items():
            weight = read(product.inputs[1])
            x = np.concatenate([each[layer] for each in passes])
            weight = weight.reshape(len(weight), -1).T if product.op_type == "Conv" else weight
            if factors is not None:
                weight = weight / factors[:, None]
                x = x * factors
            bounds = float(x.min()), float(x.max())
            if recipe.quantize == "int8-static" and seen:
                bounds = seen.bounds(1.0 if factors is None else factors, recipe.calibration_method)
            scale, zero = asymmetric_grid(*bounds)
            grid = (np.arange(256) - int(zero)) * scale if recipe.quantize.startswith("int8") else NO_GRID
            found[layer] = {"weights": histogram(*_in_steps(weight, recipe)), "activations": histogram(x, grid)}
    return found


def _in_steps(weight: np.ndarray, recipe: Recipe) -> tuple[np.ndarray, np.ndarray]:
    if recipe.quantize == "fp16":
        return weight, NO_GRID
    if recipe.quantize == "int4-weights":
        groups = int4.grouped(weight)
        return groups / four_bits(groups)[1], np.arange(-8.0, 8)
    limit, axis = int8.weight_grid(recipe)
    return weight / symmetric(weight, limit, axis)[1], np.arange(-limit, limit + 1.0)
