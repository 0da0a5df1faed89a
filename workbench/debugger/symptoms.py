"""Runs the subject whole, as its users do, to see what kind of trouble it has and on which batch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.core import Fault, TracedLayer
from workbench.debugger import reduction
from workbench.debugger.blame import OPTIMIZED_WRONGLY
from workbench.debugger.distance import LARGEST_ERROR, Ruler
from workbench.debugger.flow import Flow, Part, Tensors
from workbench.debugger.formats import EXPLAINED, weight_bits
from workbench.graph import SPAN_PARTS
from workbench.inputs import Batch
from workbench.measure.verification import Case, place_of

FAR_WORSE = 10
BLAMES_OPTIMIZATIONS = 3
"""The optimizations are at fault if the error is so many times as large with them as without."""


class Symptoms(NamedTuple):
    batch: Batch
    """The batch that shows the trouble best."""
    error: float
    failure: str = ""
    """The runtime's error message, if it does not run the batch."""
    in_runtime: reduction.Symptom | None = None
    """If the runtime fails or its optimizations are at fault, the test of whether a part of the graph shows that."""


class Whole:
    """A graph's first output, for batches of any shape."""

    def __init__(self, flow: Flow, optimized: bool = True) -> None:
        self._flow = flow
        self._part = replace(flow.part(list(flow.graph.outputs), optimized=optimized), threads=flow.threads)

    def __call__(self, batch: Batch) -> np.ndarray:
        outputs = self._part(self._flow.feed(batch))
        return np.stack(outputs[:2], -1) if self._part.outputs[0].name == SPAN_PARTS[0] else outputs[0]

    def error(self, case: Case) -> float:
        batch, expected = case
        output = self(batch)
        return Ruler.of(batch).error(output, expected) if output.shape == expected.shape else LARGEST_ERROR


def observe(subject: Flow, examples: Case, probes: list[Case]) -> Symptoms:
    """Run the user's examples and then the probes. A probe is traced in their place only if it shows far more."""
    run = Whole(subject)
    errors = []
    for case in (examples, *probes):
        try:
            errors.append(run.error(case))
        except Exception as problem:
            failure = f"ONNX Runtime fails on {place_of(case[0])}: {str(problem).strip()[-300:].rstrip('.')}."
            return Symptoms(case[0], LARGEST_ERROR, failure, reduction.fails)
    _require_same_kind(run(examples[0]), examples[1])
    del run

    explained = EXPLAINED[weight_bits(list(subject.graph))]
    limit = max(FAR_WORSE * errors[0], explained)
    worse = [(case, error) for case, error in zip(probes, errors[1:], strict=True) if error > limit]
    case, error = min(worse, key=lambda pair: pair[0][1].size * _size(pair[0][0]), default=(examples, errors[0]))
    if error > explained / 2 and error > BLAMES_OPTIMIZATIONS * Whole(subject, optimized=False).error(case):
        # In a quantized graph, optimizing also moves each result a little by rounding differently.
        least_change = max(explained / 2, min(error, 1) / 4)
        return Symptoms(case[0], error, in_runtime=reduction.optimizations_change(least_change, Ruler.of(case[0])))
    return Symptoms(case[0], error)


def smallest_runtime_fault(subject: Flow, seen: Symptoms, layers: Sequence[TracedLayer]) -> tuple[Part, Tensors] | None:
    """Return the fewest nodes that the runtime fails on or optimizes wrongly, with their inputs, if there are any."""
    optimized_wrongly = [layer for layer in layers if layer.why == OPTIMIZED_WRONGLY]
    if optimized_wrongly:
        layer = max(optimized_wrongly, key=lambda layer: layer.harm)
        symptom = reduction.optimizations_change(min(layer.added / 100, 1) / 4, Ruler.of(seen.batch))
        return reduction.smallest_part(subject, seen.batch, symptom, within=set(layer.nodes))
    return reduction.smallest_part(subject, seen.batch, seen.in_runtime) if seen.in_runtime else None


def _size(batch: Batch) -> int:
    return sum(array.size for array in batch.values())


def _require_same_kind(output: np.ndarray, expected: np.ndarray) -> None:
    if output.shape != expected.shape:
        message = f"The file gives an output of shape {output.shape}, where the original gives {expected.shape}. "
        message += "One of them has a head that the other lacks, or a head of another size."
        raise Fault("config-mismatch", message, "Give the very checkpoint that the file was exported from.")
