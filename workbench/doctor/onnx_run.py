"""Tries an ONNX file on random inputs of a few shapes, for the faults that show only when it runs."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from workbench.core import Finding
from workbench.doctor.messages import recognise
from workbench.graph import foreign
from workbench.graph.runtime import intermediates, open_session
from workbench.measure.verification import batch_dependence, place_of
from workbench.tasks import Batch
from workbench.tasks.tokens import TOKENIZED

SHAPES = ((3, 13), (1, 6))
SECONDS = 10
"""A graph can loop for ever."""
MAX_VALUES = 10**7


def try_out(model: ir.Model, path: Path) -> list[Finding]:
    inputs = foreign.inputs_of(model.graph)
    findings = []
    if names := [x.name for x in inputs if x.name in TOKENIZED and x.dtype != ir.DataType.INT64]:
        message = f"A tokenizer gives int64, but the graph takes another type for {', '.join(names)}."
        fix = "Cast those arrays before each call, or export with int64 examples."
        findings.append(Finding.warning("input-mismatch", message, fix))
    if not inputs or not all(map(_takes_random_values, inputs)):
        return findings
    session, options = open_session(path, threads=1), onnxruntime.RunOptions()
    timer = threading.Timer(SECONDS, setattr, (options, "terminate", True))
    timer.daemon = True
    timer.start()

    def run(batch: Batch) -> Any:
        return session.run(None, batch, options)[0]

    cases = []
    for batch in (foreign.example(model.graph, *shape) for shape in SHAPES):
        try:
            cases.append((batch, output := run(batch)))
        except Exception as error:  # random inputs may be invalid, so only the signs of a frozen size count
            return findings + _frozen_shape(model, str(error), batch)
        if isinstance(output, np.ndarray) and output.dtype.kind == "f" and not np.isfinite(output).all():
            return [*findings, _first_non_finite(path, batch)]
    dynamic = any(node.op_type.startswith("DynamicQuantize") for node in model.graph)
    if dynamic and (change := batch_dependence(run, cases[0])):
        message = f"A row's output moves by up to {change:.1%} of the largest with its neighbours in the batch."
        fix = "Dynamic INT8 shares one scale across a batch. Use static scales or weight-only, or run rows alone."
        findings.append(Finding.info("batch-dependent", message, fix))
    timer.cancel()
    return findings


def _takes_random_values(value: ir.Value) -> bool:
    """Return whether the input is a tensor that is open at most in its batch size and length, and not huge."""
    if not isinstance(value.type, ir.TensorType) or value.shape is None or value.dtype == ir.DataType.STRING:
        return False
    sizes = [size for size in value.shape if isinstance(size, int)]
    return all(isinstance(size, int) for size in value.shape[2:]) and np.prod(sizes, dtype=float) < MAX_VALUES


def _frozen_shape(model: ir.Model, error: str, batch: Batch) -> list[Finding]:
    likely = recognise(error)
    if not likely or likely.code != "shape-frozen":
        return []
    node = next((node for node in model.graph if f"Name:'{node.name}'" in error), None)
    message = f"The graph declares open axes, but fails on {place_of(batch)}: {error.strip()[-250:]}"
    fix = "Export it again with those axes fixed, or give the doctor the original too, for the source line."
    return [Finding.error("shape-frozen", message, fix, node and f"{node.op_type} node {node.name}")]


def _first_non_finite(path: Path, batch: Batch) -> Finding:
    """Name the first node that gives NaN or infinity. Minus infinity, which masks hold on purpose, counts last."""
    floats = [(node, x) for node, x in intermediates(path, batch) if x.dtype.kind == "f" and not np.isfinite(x).all()]
    node, array = next((pair for pair in floats if not (pair[1] < np.inf).all()), floats[0])
    message = f"On random inputs the output holds NaN or infinity. This node gives the first, in {array.dtype}."
    fix = "Float16 ends at 65504: keep this node and those that read it in float32."
    return Finding.error("non-finite", message, fix, f"{node.op_type} node {node.name}")
