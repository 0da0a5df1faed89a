"""Watches the activations that enter each linear layer while the float graph reads calibration text."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.core.progress import in_lanes
from workbench.generation.loop import first_feed
from workbench.graph.edit import convolutions, layer_of, sole_user, weight_products
from workbench.graph.runtime import open_session
from workbench.inputs import Batch, Inputs

FILE = "ranges.npz"
PERCENTILE = 95
RESULT = "result of "
"""The start of the key for a tensor between convolutions. The other keys are the layers that read a tensor."""
WORTH_QUANTIZING = 0.1
"""The share of the weights from which convolutions are quantized. A vision transformer's single one stays in float."""


@dataclass
class Ranges:
    """Statistics of each input channel of a layer. `low` and `high` have a row for each calibration text."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    square: np.ndarray

    @classmethod
    def of(cls, summaries: np.ndarray) -> "Ranges":
        """Build the ranges from each text's `summary`, stacked along axis 1."""
        return cls(summaries[0], summaries[1], summaries[2].mean(0), summaries[3].mean(0))

    def extremes(self, factors: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """Return each text's lowest and highest value, with the channels multiplied by `factors`."""
        return (self.low * factors).min(axis=1), (self.high * factors).max(axis=1)

    def bounds(self, factors: np.ndarray | float, method: str) -> tuple[float, float]:
        """Return a static range: all that was seen for "minmax", or else what holds the extremes of most texts."""
        low, high = self.extremes(factors)
        share = 100 if method == "minmax" else PERCENTILE
        return float(np.percentile(low, 100 - share)), float(np.percentile(high, share))


def summary(x: np.ndarray) -> np.ndarray:
    """Return the least, greatest, mean and mean square value of each channel, over the tokens."""
    return np.stack([x.min(-2), x.max(-2), x.mean(-2), np.square(x).mean(-2)])


def heavy_convolutions(graph: ir.Graph) -> list[ir.Node]:
    """Return the main graph's convolutions, if they hold enough of its weights to be worth quantizing."""
    found = [node for node in convolutions(graph) if node.graph is graph]
    total = sum(value.const_value.nbytes for value in graph.initializers.values())
    return found if sum(node.inputs[1].const_value.nbytes for node in found) > WORTH_QUANTIZING * total else []


def integer_results(convs: list[ir.Node]) -> dict[ir.Node, ir.Value]:
    """Return each node that can work in integers once these convolutions do, with its result after any ReLU."""
    found: dict[ir.Node, ir.Value] = {}
    for node in convs[0].graph:
        follows = node.op_type in ("Add", "MaxPool", "GlobalAveragePool") and set(node.inputs) <= set(found.values())
        if node in convs or follows:
            relu = node.op_type in ("Conv", "Add") and sole_user(node.outputs[0], "Relu", "Clip")
            found[node] = (relu or node).outputs[0]
    return found


def tap(model: ir.Model, results: bool = False) -> dict[str, list[str]]:
    """Make the input of every layer an output of the graph, channels last, and return those outputs' names by layer.

    A layer inside a branch or a loop is left out, because the main graph cannot see its input.
    """
    taps: dict[str, list[str]] = {}
    convs = heavy_convolutions(model.graph)
    products = [node for node in weight_products(model.graph) if node.graph is model.graph]
    wanted = [(layer_of(node), node.inputs[0], node in convs) for node in (*products, *convs)]
    if convs and results:
        wanted += [(RESULT + x.name, x, True) for x in integer_results(convs).values()]
    for key, value, channels_first in wanted:
        if channels_first:
            flat = ir.node("Constant", [], {"value_ints": [0, 0, -1]})
            joined = ir.node("Reshape", [value, flat.outputs[0]])
            turned = ir.node("Transpose", joined.outputs, {"perm": [0, 2, 1]})
            model.graph.extend([flat, joined, turned])
            value = turned.outputs[0]
        if not value.is_graph_output():
            value.dtype = ir.DataType.FLOAT
            model.graph.outputs.append(value)
        taps.setdefault(key, []).append(value.name)
    return taps


def _run(session: Any, batch: Batch) -> dict[str, np.ndarray]:
    """Return every output of the graph by name, as a matrix whose columns are its last axis."""
    names = [value.name for value in session.get_outputs()]
    values = session.run(None, first_feed(session, batch))
    return {name: x.reshape(-1, x.shape[-1]) for name, x in zip(names, values, strict=True) if np.ndim(x)}


def activations(session: Any, taps: dict[str, list[str]], batch: Batch) -> dict[str, np.ndarray]:
    """Run a batch and return each layer's inputs, with a row for each token of each of its calls."""
    values = _run(session, batch)
    return {layer: np.concatenate([values[name] for name in inputs]) for layer, inputs in taps.items()}


def record(model: ir.Model, weights: Path, inputs: Inputs, threads: int, out: Path) -> None:
    """Write each layer's activation statistics to `out`. A batch has examples of one length, so none is padded."""
    taps = tap(model, results=True)
    together = len(inputs.in_order(1)[0])
    session = open_session(model, 1, weights)

    def summaries(group: list[int]) -> dict[str, np.ndarray]:
        values = _run(session, inputs.batch(group))
        count = max(1, len(group) // together)

        @cache  # query, key and value have one input
        def of(*names: str) -> np.ndarray:
            # An input that does not follow the batch, such as DeBERTa's positions, counts for every example.
            calls = [x[None].repeat(count, 0) if len(x) % count else x for x in map(values.__getitem__, names)]
            return summary(np.concatenate([x.reshape(count, -1, x.shape[-1]) for x in calls], axis=1))

        return {layer: of(*names) for layer, names in taps.items()}

    seen = list(in_lanes(summaries, inputs.of_equal_length(), threads))
    arrays: dict[str, Any] = {layer: np.concatenate([each[layer] for each in seen], axis=1) for layer in taps}
    np.savez(out / FILE, **arrays)


def load_ranges(folder: Path) -> dict[str, Ranges]:
    with np.load(folder / FILE) as arrays:
        return {layer: Ranges.of(x) for layer, x in arrays.items()}
