"""The stages that work on an exported graph. None needs torch."""

from pathlib import Path
from typing import Any

import onnx_ir as ir

from workbench.cache import Entry
from workbench.compress.calibrate import load_ranges, record
from workbench.compress.histograms import histograms
from workbench.compress.quantize import quantize
from workbench.compress.sensitivity import sensitivity
from workbench.graph import files
from workbench.graph.profile import time_nodes
from workbench.graph.runtime import open_session, runner
from workbench.graph.tune import tune
from workbench.measure.cases import CASES, load_cases
from workbench.measure.verify import verify
from workbench.recipe import Recipe
from workbench.run import Finding
from workbench.tasks.tokens import Tokens

SENSITIVITY_TOKENS = 200


def float_graph(exported: Entry, fuse: bool) -> tuple[ir.Model, list[Finding]]:
    """Tuning touches no weights and takes a moment, so each stage repeats it in place of storing a second copy."""
    model = ir.load(exported.folder / files.MODEL)
    return model, tune(model) if fuse else []


def check(out: Path, exported: Entry, fuse: bool, probes: Entry, threads: int) -> dict[str, Any]:
    model, findings = float_graph(exported, fuse)
    run = runner(open_session(model, threads, exported.folder))
    return {"verification": verify(run, load_cases(probes.folder / CASES)), "findings": findings}


def calibrate(out: Path, exported: Entry, fuse: bool, calibration: Entry, budget: int, threads: int) -> None:
    record(float_graph(exported, fuse)[0], exported.folder, Tokens.load(calibration.folder).head(budget), threads, out)


def compress(out: Path, exported: Entry, recipe: Recipe, ranges: Entry | None) -> dict[str, Any]:
    model, _ = float_graph(exported, recipe.fuse)
    quantize(model, recipe, load_ranges(ranges.folder) if ranges else {})
    return {"layers": files.bytes_by_layer(model.graph), "files": files.save(model, out)}


def analyse(
    out: Path, exported: Entry, recipe: Recipe, ranges: Entry | None, calibration: Entry, threads: int
) -> dict[str, Any]:
    seen = load_ranges(ranges.folder) if ranges else {}
    tokens = Tokens.load(calibration.folder).head(SENSITIVITY_TOKENS)
    batches = [tokens.batch(group) for group in tokens.in_order(1)]
    inputs = (recipe, seen, batches, threads)
    return {
        "histograms": histograms(float_graph(exported, recipe.fuse)[0], exported.folder, *inputs),
        "errors": sensitivity(float_graph(exported, recipe.fuse)[0], *inputs, scratch=out),
    }


def profile(out: Path, built: Entry, original: Entry, batch_size: int, length: int, threads: int) -> dict[str, Any]:
    batch = Tokens.load(original.folder).shaped([length] * batch_size)
    return time_nodes(built.folder, batch, threads, out) | {"bytes": built.result["layers"]}
