"""The stages that work on an exported graph. None needs torch."""

from collections import Counter
from pathlib import Path
from typing import Any

import onnx_ir as ir

from workbench.cache import Entry
from workbench.compress.calibrate import load_ranges, record
from workbench.compress.histograms import histograms
from workbench.compress.quantize import quantize
from workbench.compress.sensitivity import sensitivity
from workbench.graph import files, foreign
from workbench.graph.clean import clean
from workbench.graph.runtime import open_session, runner
from workbench.graph.spans import part_spans
from workbench.graph.tune import tune
from workbench.measure.cases import CASES, load_cases
from workbench.measure.verify import verify
from workbench.recipe import Recipe
from workbench.run import Fault, Finding, Source
from workbench.tasks.inputs import load_inputs

SENSITIVITY_TOKENS = 200
OLDEST_OPSET = 11


def adopt(out: Path, model: Source) -> None:
    """A file from another tool stands in for the export."""
    graph = foreign.load(model.folder / model.file)
    if (opset := graph.opset_imports.get("", 0)) < OLDEST_OPSET:
        message = f"The file has opset {opset}, and quantized operators need {OLDEST_OPSET}."
        raise Fault("version-unsupported", message, "Export it again, or use onnx.version_converter.", model.name)
    clean(graph)
    files.save_apart(graph, out)


def float_graph(exported: Entry, fuse: bool) -> tuple[ir.Model, list[Finding]]:
    """Tuning touches no weights and takes a moment, so each stage repeats it in place of storing a second copy."""
    model = ir.load(exported.folder / files.MODEL)
    return model, tune(model) if fuse else []


def check(out: Path, exported: Entry, fuse: bool, probes: Entry, threads: int) -> dict[str, Any]:
    model, findings = float_graph(exported, fuse)
    run = runner(open_session(model, threads, exported.folder))
    return {"verification": verify(run, load_cases(probes.folder / CASES)), "findings": findings}


def calibrate(out: Path, exported: Entry, fuse: bool, calibration: Entry, budget: int, threads: int) -> None:
    record(float_graph(exported, fuse)[0], exported.folder, load_inputs(calibration.folder).head(budget), threads, out)


def compress(out: Path, exported: Entry, recipe: Recipe, ranges: Entry | None) -> dict[str, Any]:
    model, _ = float_graph(exported, recipe.fuse)
    part_spans(model.graph)
    findings = quantize(model, recipe, load_ranges(ranges.folder) if ranges else {})
    operators, layers = Counter(node.op_type for node in model.graph), files.bytes_by_layer(model.graph)
    return {"operators": operators, "layers": layers, "files": files.save(model, out), "findings": findings}


def analyse(
    out: Path, exported: Entry, recipe: Recipe, ranges: Entry | None, calibration: Entry, threads: int
) -> dict[str, Any]:
    seen = load_ranges(ranges.folder) if ranges else {}
    tokens = load_inputs(calibration.folder).head(SENSITIVITY_TOKENS)
    batches = [tokens.batch(group) for group in tokens.in_order(1)]
    inputs = (recipe, seen, batches, threads)
    return {
        "histograms": histograms(float_graph(exported, recipe.fuse)[0], exported.folder, *inputs),
        "errors": sensitivity(float_graph(exported, recipe.fuse)[0], *inputs, scratch=out),
    }
