"""Separates cause from effect, by running each model with one of the other's layers in place of its own.

A layer is the nodes that lead to one pair of tensors from the earlier pairs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from workbench.debugger.distance import NOISE, Ruler
from workbench.debugger.flow import Flow, Part, operands
from workbench.debugger.pairing import Pair
from workbench.graph.edit import is_constant
from workbench.inputs import Batch

State = dict[Pair, np.ndarray]
"""The tensors at the pairs, in the original's shapes."""


@dataclass
class Side:
    """One model's version of a layer."""

    part: Part
    reads: dict[ir.Value, Pair]
    batch: Batch
    is_subject: bool

    def tensors(self, state: State) -> dict[ir.Value, np.ndarray]:
        tensors = self.part.flow.feed(self.batch)
        for value, pair in self.reads.items():
            tensors[value] = pair.as_ours(state[pair]) if self.is_subject else state[pair]
        return tensors

    def __call__(self, state: State) -> np.ndarray:
        return self.part(self.tensors(state))[0]

    def open(self, state: State) -> None:
        """Start its session now, so that several threads can then run it."""
        self.part.open(self.tensors(state))

    def own_nodes(self) -> list[ir.Node]:
        """Return its nodes, without those of earlier layers that it needs only for a shape."""
        return self.part.flow.nodes_for(self.part.outputs, self.reads, shapes=False)

    def own_weights(self) -> list[ir.Value]:
        return list(dict.fromkeys(x for node in self.own_nodes() for x in operands(node) if is_constant(x)))


class Layer(NamedTuple):
    pair: Pair
    ours: Side
    theirs: Side


class Effects(NamedTuple):
    built_up: float
    added: float
    won_back: float
    harm: float


def cut_into_layers(subject: Flow, original: Flow, pairs: Sequence[Pair], batch: Batch) -> list[Layer]:
    def side(flow: Flow, end: ir.Value, earlier: dict[ir.Value, Pair]) -> Side:
        part = flow.part([end], earlier)
        return Side(part, {value: earlier[value] for value in part.inputs if value in earlier}, batch, flow is subject)

    layers = []
    for index, pair in enumerate(pairs):
        ours = side(subject, pair.ours, {earlier.ours: earlier for earlier in pairs[:index]})
        theirs = side(original, pair.theirs, {earlier.theirs: earlier for earlier in pairs[:index]})
        layers.append(Layer(pair, ours, theirs))
    return layers


class Experiment:
    """Both models on one batch. `outputs` are the pairs that are the models' outputs."""

    def __init__(self, layers: list[Layer], outputs: list[Pair], ruler: Ruler) -> None:
        self.layers = layers
        self.outputs = outputs
        self.ruler = ruler
        self.expected: State = {layer.pair: layer.pair.expected for layer in layers}
        self.actual: State = {}
        for layer in layers:
            layer.theirs.open(self.expected)
            self.actual[layer.pair] = layer.pair.as_theirs(layer.ours(self.actual))
        self.error = self._output_error(self.actual)

    def fed(self, layer: Layer) -> np.ndarray:
        """Return what the subject's layer gives for the original's input."""
        return layer.pair.as_theirs(layer.ours(self.expected))

    def effects(self, layer: Layer, fed: np.ndarray) -> Effects:
        built_up = self.ruler.error(self.actual[layer.pair], layer.pair.expected)
        added = self.ruler.error(fed, layer.pair.expected)
        if added < NOISE:  # the two versions are one function, so swapping them changes nothing
            return Effects(built_up, added, won_back=0.0, harm=0.0)
        restored = layer.pair.as_theirs(layer.theirs(self.actual))
        error_if_restored = self._error_after(layer, restored, in_subject=True)
        harm = self._error_after(layer, fed, in_subject=False)
        return Effects(built_up, added, self.error - error_if_restored, harm)

    def _error_after(self, swapped: Layer, result: np.ndarray, in_subject: bool) -> float:
        """Return the output error of one model, run on from a layer that gave this result instead of its own."""
        unchanged = self.actual if in_subject else self.expected
        later = self.layers[self.layers.index(swapped) + 1 :]
        sides = {layer.pair: layer.ours if in_subject else layer.theirs for layer in later}
        last_reader = {pair: reader for reader, side in sides.items() for pair in side.reads.values()}
        changed = {swapped.pair: result}
        for pair, side in sides.items():
            if not changed.keys().isdisjoint(side.reads.values()):
                changed[pair] = pair.as_theirs(side(unchanged | changed))
            for earlier in side.reads.values():
                if last_reader[earlier] is pair and earlier not in self.outputs:
                    changed.pop(earlier, None)
        return self._output_error(unchanged | changed)

    def _output_error(self, state: State) -> float:
        return max(self.ruler.error(state[pair], pair.expected) for pair in self.outputs)
