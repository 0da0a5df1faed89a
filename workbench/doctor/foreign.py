"""Compares a file from another tool with its original. Called in a worker, and only on a file that is trusted."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from workbench.core import Finding, Source
from workbench.doctor.folder import tokens_beyond
from workbench.doctor.mismatches import cause, problems_of
from workbench.graph import foreign
from workbench.graph.runtime import runner
from workbench.inputs import Batch, Runner
from workbench.measure.verification import CASES, Case, error_of, load_cases
from workbench.models.loading import load
from workbench.models.local import graph_source
from workbench.targets import Target
from workbench.tasks import Task

MAX_QUANTIZATION_ERROR = 0.25
"""How far quantization alone may move an output, as a share of the largest."""


def loads(path: Path, target: Target) -> list[Finding]:
    try:
        target.open(path, 1)
    except Exception as error:
        message = f"PyTorch does not load it: {str(error).strip()[:400]}"
        fix = "Import any library that defines its operators, or export it again with this PyTorch."
        return [Finding.error("invalid-graph", message, fix, str(path))]
    return []


def compare(path: Path, target: Target, quantized: bool, model: Source, task: Task, probes: Path) -> list[Finding]:
    cases = load_cases(probes / CASES)
    if target.name == "onnx":
        graph = foreign.read_model(graph_source(path, weights=False), task)
        inputs = {value.name: value for value in foreign.inputs_of(graph.graph)}
        takes = {name: value.dtype.numpy().name for name, value in inputs.items()}
        opened = runner(foreign.session_of(graph, path, 1))
        rows = foreign.table_rows(inputs["input_ids"]) if "input_ids" in inputs else 0
        if rows and model.on_disk:
            errors = [finding for finding in tokens_beyond(model.tokenizer_folder, rows) if finding.severity == "error"]
            if errors:
                return errors
    else:
        takes = target.inputs(path)
        opened = target.open(path, 1)
    given = list(cases[0][0])
    unknown = [name for name in takes if name not in given]
    if unknown and len(takes) != len(given):
        message = f"The export takes {', '.join(takes)}, but the original is given {', '.join(given)}."
        fix = "Give example_inputs under the export's names, or export again with the model's."
        return [Finding.error("input-mismatch", message, fix, unknown[0])]
    sources = dict(zip(takes, given if unknown else takes, strict=True))

    def feed(batch: Batch) -> Batch:
        return {name: batch[sources[name]].astype(kind or batch[sources[name]].dtype) for name, kind in takes.items()}

    def run(batch: Batch) -> np.ndarray:
        return opened(feed(batch))

    finding = _another_head(run, cases, model, task)
    if finding:
        return [finding]
    problems = problems_of(run, cases)
    if quantized and problems and all(finding.code == "output-mismatch" for _, finding in problems):
        error = max(error_of(run(case[0]), case) for case, _ in problems)
        return [] if target.name == "onnx" else [_quantization_error(error)]  # an ONNX file is traced
    return [cause(load(model, task), run, cases, problems, target, path, feed)] if problems else []


def _another_head(run: Runner, cases: list[Case], model: Source, task: Task) -> Finding | None:
    """Return a finding if the file gives another kind of output than the original, which no frozen size explains."""
    batch, expected = cases[0]
    widths = {output.shape[-1:] for _, output in cases}
    with suppress(Exception):  # a file that does not run is explained later
        shape = run(batch).shape
        wider = len(widths) == 1 and shape[:-1] == expected.shape[:-1] and shape != expected.shape
        if wider or len(shape) != expected.ndim:
            message = (
                f"The file gives an output of shape {shape}, where {model.name} gives {task.head.output} of shape "
            )
            message += f"{expected.shape}. One of them has a head that the other lacks, or a head of another size."
            return Finding.error(
                "config-mismatch", message, "Give the very checkpoint that the file was exported from."
            )
    return None


def _quantization_error(error: float) -> Finding:
    message = f"The file is quantized, and up to {error:.1%} of the largest output away from the original."
    if error < MAX_QUANTIZATION_ERROR:
        return Finding.info("quality-drop", message, "Score it on your own data.")
    fix = "Quantize with a reduced range, as the full one overflows on x86 without VNNI, and with per-channel scales. "
    fix += "A run of the original here names the layers at fault. If it has none, the file is of other weights."
    return Finding.warning("quality-drop", message, fix)
