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
    findings = _narrow_integers(inputs)
    if not inputs or not all(map(_understood, inputs)):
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
            return findings + _frozen(model, str(error), batch)
        if isinstance(output, np.ndarray) and output.dtype.kind == "f" and not np.isfinite(output).all():
            return [*findings, _first_non_finite(path, batch)]
    dynamic = any(node.op_type.startswith("DynamicQuantize") for node in model.graph)
    if dynamic and (change := batch_dependence(run, cases[0])):
        message = f"A row's output moves by up to {change:.1%} of the largest with its neighbours in the batch."
        fix = "Dynamic INT8 shares one scale across a batch. Use static scales or weight-only, or run rows alone."
        findings.append(Finding.info("batch-dependent", message, fix))
    timer.cancel()
    return findings


def _understood(value: ir.Value) -> bool:
    """A tensor that is open at most in its batch size and length, and not huge."""
    if not isinstance(value.type, ir.TensorType) or value.shape is None or value.dtype == ir.DataType.STRING:
        return False
    sizes = [size for size in value.shape if isinstance(size, int)]
    return all(isinstance(size, int) for size in value.shape[2:]) and np.prod(sizes, dtype=float) < MAX_VALUES


def _narrow_integers(inputs: list[ir.Value]) -> list[Finding]:
    names = [x.name for x in inputs if x.name in TOKENIZED and x.dtype != ir.DataType.INT64]
    message = f"A tokenizer gives int64, but the graph takes another type for {', '.join(names)}."
    fix = "Cast those arrays before each call, or export with int64 examples."
    return [Finding.warning("input-mismatch", message, fix)] * bool(names)


def _frozen(model: ir.Model, error: str, batch: Batch) -> list[Finding]:
    likely = recognise(error)
    if not likely or likely.code != "shape-frozen":
        return []
    node = next((node for node in model.graph if f"Name:'{node.name}'" in error), None)
    return [
        Finding.error(
            "shape-frozen",
            f"The graph declares open axes, but fails on {place_of(batch)}: {error.strip()[-250:]}",
            "Export it again with those axes fixed, or give the doctor the original too, for the source line.",
            node and f"{node.op_type} node {node.name}",
        )
    ]


def _first_non_finite(path: Path, batch: Batch) -> Finding:
    """A mask holds minus infinity on purpose, so that counts only where nothing else is found."""
    floats = [(node, x) for node, x in intermediates(path, batch) if x.dtype.kind == "f" and not np.isfinite(x).all()]
    node, array = next((pair for pair in floats if not (pair[1] < np.inf).all()), floats[0])
    return Finding.error(
        "non-finite",
        f"On random inputs the output holds NaN or infinity. This node gives the first, in {array.dtype}.",
        "Float16 ends at 65504: keep this node and those that read it in float32.",
        f"{node.op_type} node {node.name}",
    )
