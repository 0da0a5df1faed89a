"""Finds what is behind a layer's error, and whether its number format explains so much."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from workbench.core import Cause
from workbench.debugger import wording
from workbench.debugger.distance import LARGEST_ERROR, NOISE
from workbench.debugger.effects import Experiment, Layer, Side, State
from workbench.debugger.formats import EXPLAINED, FEWEST_WEIGHTS, coarsest_int8_error, weight_bits
from workbench.debugger.matching import ALIKE, is_transposed, likeness
from workbench.debugger.naming import CONVOLUTION, LINEAR
from workbench.debugger.pairing import CLEARLY
from workbench.debugger.products import Product
from workbench.debugger.rounding import Rounded, roundings, without_rounding
from workbench.graph.edit import read

OPTIMIZED_WRONGLY = "ONNX Runtime's graph optimizations change its result"
WRONG_GAIN = 0.1
"""Rounding leaves weights as large as they were on average. A wrong scale, or other weights, do not."""


class Blame(NamedTuple):
    cause: Cause
    why: str
    from_weights: float
    is_faulty: bool
    rounded: Rounded | None
    """The rounding of activations that matters most."""


class Inquiry:
    """The experiments on one layer. `fed` is what it gives for the original's input."""

    def __init__(self, layer: Layer, kind: str, fed: np.ndarray, trial: Experiment, matches: dict[Product, Product]):
        self.layer = layer
        self.kind = kind
        self.fed = fed
        self.trial = trial
        self.nodes = layer.ours.own_nodes()
        self.products = {ours: theirs for ours, theirs in matches.items() if ours.node in self.nodes}
        self.bits = weight_bits(self.nodes)
        self.added = self._error(fed)

    def blame(self) -> Blame:
        if self.added < NOISE:
            return Blame("export", "it computes what the original does", self.added, False, None)
        tensors = self.layer.ours.tensors(self.trial.expected)
        all_rounded = roundings(self.nodes, self.layer.ours.part.flow, tensors, self.trial.ruler)
        rounds = bool(all_rounded) or any(node.op_type.startswith(("DynamicQ", "QLinear")) for node in self.nodes)
        if self.added > EXPLAINED[min(self.bits, 8) if rounds else self.bits]:
            (unoptimized,) = replace(self.layer.ours.part, optimized=False)(tensors)
            if CLEARLY * self._error(unoptimized) < self.added:
                return Blame("export", OPTIMIZED_WRONGLY, self._error(unoptimized), True, None)

        rounded, has_wrong_range = self._worst_rounding(all_rounded)
        unrounded = self._unrounded(self.trial.expected) if rounds else self.fed
        if unrounded is None:  # it works in integers throughout, so only its weights' likeness can tell
            is_wrong = any(likeness(ours.corner, theirs.corner) < ALIKE for ours, theirs in self.products.items())
            from_weights = self.added if is_wrong else 0.0
        else:
            from_weights = min(self._error(unrounded), self.added)
            is_wrong = from_weights > EXPLAINED[self.bits] and not self._is_only_coarse()
        if not is_wrong and 2 * from_weights**2 < self.added**2:  # errors add as squares
            return Blame("activations", wording.about_rounding(rounded), from_weights, has_wrong_range, rounded)
        return Blame(*self._weights_or_export(is_wrong), from_weights, is_wrong, rounded)

    def _error(self, result: np.ndarray) -> float:
        return self.trial.ruler.error(result, self.layer.pair.expected)

    def _unrounded(self, state: State, only: Collection[ir.Node] = ()) -> np.ndarray | None:
        has_relu = any(node.op_type in ("Relu", "Clip") for node in self.layer.theirs.own_nodes())
        return without_rounding(self.layer.ours.part, self.layer.ours.tensors(state), has_relu, only)

    def _worst_rounding(self, all_rounded: list[Rounded]) -> tuple[Rounded | None, bool]:
        """Return the rounding that loses most, and whether its range is wrong and is most of the layer's error.

        A range can be wrong and do no harm, as when it clips values that a softmax would ignore.
        """
        wrong = [rounded for rounded in all_rounded if rounded.has_wrong_range]
        result = self._unrounded(self.trial.expected, [rounded.node for rounded in wrong]) if wrong else None
        if result is not None and CLEARLY * self._error(result) < self.added:
            return wrong[0], True  # the later ones may only be given what that one has spoilt
        others = [rounded for rounded in all_rounded if not rounded.has_wrong_range]
        return max(others or wrong, key=lambda rounded: rounded.error, default=None), False

    def _is_only_coarse(self) -> bool:
        """Return whether 8-bit weights are a rounding of the original's, however crude.

        Random input weighs every weight alike, so the error on it is that of the weights themselves.
        """
        if self.bits != 8:
            return False
        rng = np.random.default_rng(0)
        noise = {}
        for pair in {*self.layer.ours.reads.values(), *self.layer.theirs.reads.values()}:
            noise[pair] = pair.as_theirs(rng.standard_normal(pair.expected.shape, np.float32))
        ours = self._unrounded(noise)
        assert ours is not None
        theirs = self.layer.theirs(noise)
        gain = np.vdot(ours, theirs) / (np.vdot(theirs, theirs) or 1)
        crudest = max((coarsest_int8_error(x) for x in _learned(self.layer.theirs) if x.ndim > 1), default=0)
        return abs(gain - 1) < WRONG_GAIN and self.trial.ruler.error(ours, theirs) < max(crudest, EXPLAINED[8])

    def _weights_or_export(self, is_wrong: bool) -> tuple[Cause, str]:
        if self.added >= LARGEST_ERROR and self.bits == 16:
            return "export", "its result overflows float16"
        given = {value.name for value in self.layer.ours.part.flow.graph.inputs}
        lacking = [x.name for x in self.layer.theirs.part.inputs if x.is_graph_input() and x.name not in given]
        if lacking and is_wrong:
            return "export", f"the file lacks the input {lacking[0]}, which the original reads here"
        if any(is_transposed(ours, theirs) for ours, theirs in self.products.items()):
            return "weights", "its weights are transposed"
        if self.kind not in (LINEAR, CONVOLUTION) and _has_the_weights(self.layer.ours, self.layer.theirs):
            if self.bits == 16 and not is_wrong:
                return "activations", "it computes in float16"
            return "export", wording.about_operators(self.layer, self.fed, self.trial.ruler)
        if self.bits == 32 or (is_wrong and self.bits == 16):
            return "weights", "its weights are not the original's"
        if is_wrong:
            return "weights", "its weights or their scales are not a rounding of the original's"
        return "weights", f"its weights are rounded to {self.bits} bits"


def _learned(side: Side) -> list[np.ndarray]:
    arrays = (read(value) for value in side.own_weights() if value.const_value.dtype.is_floating_point())
    return [array for array in arrays if array.size >= FEWEST_WEIGHTS and not _is_mask(array)]


def _is_mask(array: np.ndarray) -> bool:
    sample = array.ravel()[:: array.size // 2048 * 2 + 1]
    return array.ndim > 1 and len(np.unique(sample)) <= 2


def _has_the_weights(ours: Side, theirs: Side) -> bool:
    """Return whether each of the original's weights is in our layer, in any layout, or as a third of a fused one."""
    wanted = [_signature(array) for array in _learned(theirs)]
    held = []
    for array in _learned(ours) if wanted else ():
        held += [_signature(piece) for piece in (array, *np.array_split(array, 3, axis=-1))]
    return all(any(np.allclose(found, x, rtol=0, atol=NOISE * x[1]) for found in held) for x in wanted)


def _signature(array: np.ndarray) -> tuple[float, float]:
    flat = array.ravel()
    return float(flat.sum(dtype=float)), float(np.sqrt(np.einsum("i,i", flat, flat, dtype=float)))
