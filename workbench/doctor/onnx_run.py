"""Tries an ONNX file on random inputs of a few shapes and on real text, for the faults that show only when it runs."""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from workbench.core import Finding
from workbench.data import SAMPLES
from workbench.doctor.folder import read_tokenizer
from workbench.doctor.messages import recognise
from workbench.graph import foreign
from workbench.inputs import Batch
from workbench.inputs.tokens import TOKENIZED
from workbench.measure.verification import batch_dependence, place_of

SHAPES = ((3, 13), (1, 6))
SECONDS = 10
"""A graph can loop for ever."""
MAX_VALUES = 10**7
TEXTS = 32
JOINED_LENGTH = 128


def try_out(model: ir.Model, path: Path, folder: Path) -> list[Finding]:
    """Return what running the model shows. `folder` may hold its tokenizer."""
    inputs = foreign.inputs_of(model.graph)
    findings = []
    names = [x.name for x in inputs if x.name in TOKENIZED and x.dtype != ir.DataType.INT64]
    if names:
        message = f"A tokenizer gives int64, but the graph takes another type for {', '.join(names)}."
        fix = "Cast those arrays before each call, or export with int64 examples."
        findings.append(Finding.warning("input-mismatch", message, fix))
    if not inputs or not all(map(_takes_random_values, inputs)):
        return findings
    session = foreign.session_of(model, path, threads=1)
    options = onnxruntime.RunOptions()
    timer = threading.Timer(SECONDS, setattr, (options, "terminate", True))
    timer.daemon = True
    timer.start()

    def run(batch: Batch) -> Any:
        return session.run(None, batch, options)[0]

    cases = []
    for batch in (foreign.example(model.graph, *shape) for shape in SHAPES):
        try:
            output = run(batch)
            cases.append((batch, output))
        except Exception as error:  # random inputs may be invalid, so only the signs of a frozen size count
            return findings + _frozen_shape(model, str(error), batch)
        if _is_non_finite(output):
            return [*findings, _first_non_finite(model, batch, "random inputs")]
    for text, batch in _real_texts(model.graph, folder):
        try:
            output = run(batch)
        except Exception:  # the text may be too long for the model, or hold a token that was reported already
            continue
        if _is_non_finite(output):
            return [*findings, _first_non_finite(model, batch, f"the text {text[:60]!r}")]
    dynamic = any(node.op_type.startswith("DynamicQuantize") for node in model.graph.all_nodes())
    change = batch_dependence(run, cases[0]) if dynamic else 0
    if change:
        message = f"A row's output moves by up to {change:.1%} of the largest with its neighbours in the batch."
        fix = "This file has one activation scale for a whole batch. Quantize its original here, or run rows alone."
        findings.append(Finding.info("batch-dependent", message, fix))
    timer.cancel()
    return findings


def _is_non_finite(output: Any) -> bool:
    return isinstance(output, np.ndarray) and output.dtype.kind == "f" and not np.isfinite(output).all()


def _real_texts(graph: ir.Graph, folder: Path) -> Iterator[tuple[str, Batch]]:
    """Yield sample texts with their batches. Real text drives a few activations far higher than random tokens do."""
    takes_tokens = any(value.name == "input_ids" for value in graph.inputs)
    tokenizer = read_tokenizer(folder) if takes_tokens else None
    if tokenizer:
        rows = (SAMPLES / "reviews-evaluation.tsv").read_text(encoding="utf-8").splitlines()[1 : TEXTS + 1]
        texts = [max(row.split("\t"), key=len) for row in rows]
        tokenizer.enable_truncation(JOINED_LENGTH)
        for text in (" ".join(texts), *texts):
            ids = tokenizer.encode(text).ids
            batch = foreign.example(graph, 1, len(ids))
            real = {"input_ids": ids, "token_type_ids": [0], "position_ids": range(len(ids))}
            yield text, {name: np.resize(real.get(name, x), x.shape).astype(x.dtype) for name, x in batch.items()}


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


def _first_non_finite(model: ir.Model, batch: Batch, inputs: str) -> Finding:
    """Name the first node that gives NaN or infinity. Minus infinity, which masks hold on purpose, counts last."""
    floats = [(node, x) for node, x in foreign.intermediates(model, batch) if _is_non_finite(x)]
    node, array = next((pair for pair in floats if not (pair[1] < np.inf).all()), floats[0])
    message = f"On {inputs} the output holds NaN or infinity. This node gives the first, in {array.dtype}."
    fix = "Float16 ends at 65504: keep this node and those that read it in float32."
    return Finding.error("non-finite", message, fix, f"{node.op_type} node {node.name}")
