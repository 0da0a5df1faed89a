"""Measures each part of a model that has several graphs: its weights, its time and its error."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from workbench.core import Fault, Part
from workbench.graph import files
from workbench.graph.runtime import open_session
from workbench.inputs import DECODER_IDS, Batch
from workbench.measure import timing
from workbench.tasks.head import Cut

SECONDS = 0.2
TOLERANCE = 0.05
"""A part may be so far from the whole graph that it was cut from, since the runtime fuses each in its own way."""


def tensors_at_cuts(folder: Path, cuts: list[Cut], batch: Batch, threads: int) -> Batch:
    """Run the whole graph, and return every tensor at which a part starts or ends."""
    model = ir.load(folder / files.MODEL)
    named = ir.convenience.create_value_mapping(model.graph)
    names = list({name for cut in cuts for name in (*cut.takes, *cut.gives) if name in named and name not in batch})
    model.graph.outputs.extend(named[name] for name in names if not named[name].is_graph_output())
    return batch | dict(zip(names, open_session(model, threads, folder).run(names, batch), strict=True))


def _distance(output: np.ndarray, expected: np.ndarray) -> float:
    """Return the relative error. Each vector is centred, since a shift of all logits changes no answer."""
    output, expected = (x - x.mean(axis=-1, keepdims=True) for x in (output, expected))
    return float(np.linalg.norm(output - expected) / (np.linalg.norm(expected) + 1e-12))


def measure(folder: Path, cut: Cut, in_float: Batch, in_whole: Batch, threads: int) -> Part:
    """`in_float` has the tensors of the float graph at the cuts, and `in_whole` those of the graph in `folder`."""
    session = open_session(folder / cut.file, threads)
    taken = {value.name for value in session.get_inputs()}
    first = next(iter(cut.gives))

    def run(tensors: Batch) -> np.ndarray:
        return session.run(None, {own: tensors[name] for name, own in cut.takes.items() if own in taken})[0]

    departure = _distance(run(in_whole), in_whole[first])
    if not departure <= TOLERANCE:
        message = f"{cut.file} is {departure:.0%} away from the whole graph that it was cut from."
        raise Fault("output-mismatch", message, "Do not use this export. Try fuse=False.", cut.file)

    one_step = {name: values[:, :1] if name == DECODER_IDS else values for name, values in in_float.items()}
    weights = ir.load(folder / cut.file).graph.initializers.values()
    return Part(
        name=cut.name,
        file=cut.file,
        size_bytes=sum(value.const_value.nbytes for value in weights),
        time_ms=float(np.median(timing.race([partial(run, one_step)], SECONDS, pause=0))),
        error=100 * _distance(run(in_float), in_float[first]),
    )
