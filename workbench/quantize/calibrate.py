"""Watches the activations that enter each linear layer while the float graph reads calibration text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.core import track
from workbench.graph.edit import layer_of, weight_products
from workbench.graph.runtime import open_session
from workbench.tasks import Inputs

FILE = "ranges.npz"
PERCENTILE = 95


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
    return np.stack([x.min(0), x.max(0), x.mean(0), np.square(x).mean(0)])


def tap(model: ir.Model) -> dict[str, list[str]]:
    """Make the input of every linear layer an output of the graph, and return those outputs' names by layer."""
    taps: dict[str, list[str]] = {}
    for product in weight_products(model.graph):
        value = product.inputs[0]
        if not value.is_graph_output():
            value.dtype = ir.DataType.FLOAT
            model.graph.outputs.append(value)
        taps.setdefault(layer_of(product), []).append(value.name)
    return taps


def activations(session: Any, taps: dict[str, list[str]], batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Run a batch and return each layer's inputs, with a row for each token of each of its calls."""
    names = [value.name for value in session.get_outputs()]
    values = dict(zip(names, session.run(None, {x.name: batch[x.name] for x in session.get_inputs()}), strict=True))
    rows = {name: values[name].reshape(-1, values[name].shape[-1]) for inputs in taps.values() for name in inputs}
    return {layer: np.concatenate([rows[name] for name in inputs]) for layer, inputs in taps.items()}


def record(model: ir.Model, weights: Path, inputs: Inputs, threads: int, out: Path) -> None:
    """Write each layer's activation statistics to `out`. Texts run one at a time, so that no padding is counted."""
    taps = tap(model)
    session = open_session(model, threads, weights)
    seen: dict[str, list[np.ndarray]] = {layer: [] for layer in taps}
    for group in track(inputs.in_order(1)):
        for layer, x in activations(session, taps, inputs.batch(group)).items():
            seen[layer].append(summary(x))
    arrays: dict[str, Any] = {layer: np.stack(rows, axis=1) for layer, rows in seen.items()}
    np.savez(out / FILE, **arrays)


def load_ranges(folder: Path) -> dict[str, Ranges]:
    with np.load(folder / FILE) as arrays:
        return {layer: Ranges.of(x) for layer, x in arrays.items()}
