"""ONNX: export in float, tune the graph, verify it, and then quantize it."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.cache import Entry
from workbench.steps import Steps
from workbench.targets.base import Order, Target, quantization

if TYPE_CHECKING:
    import numpy as np

    from workbench.measure.verify import Runner
    from workbench.tasks.tokens import Batch

STAGES = "targets.onnx.stages"
CALIBRATION_TOKENS = {"int8-dynamic": 1000, "int8-static": 4000}
"""Outliers sit in the same few channels in every text; a fixed range needs to have seen more."""


class Onnx(Target):
    name, title, file, outline = "onnx", "ONNX", "model.onnx", "graph.onnx"
    about = "For ONNX Runtime, at any shape."
    attempt = "torch.onnx.export(module, inputs, io.BytesIO(), opset_version=20, dynamo=False)"
    needs_torch, side_by_side = False, True

    def export(self, steps: Steps, order: Order) -> Entry:
        steps.light.preload(f"workbench.{STAGES}")
        if order.weights.kind == "onnx":
            return steps.stage("Reading the graph", f"{STAGES}:adopt", order.weights)
        inputs = (order.weights, order.job.task, order.example)
        return steps.stage("Exporting to ONNX", "targets.onnx.export:export", *inputs, torch=True)

    def check(self, steps: Steps, order: Order, exported: Entry) -> Entry:
        return steps.stage("Verifying", f"{STAGES}:check", exported, order.recipe.fuse, order.probes, order.job.threads)

    def calibrate(self, steps: Steps, order: Order, exported: Entry) -> Entry | None:
        recipe = order.recipe
        if recipe.quantize != "int8-static" and not (recipe.quantize == "int8-dynamic" and recipe.smooth):
            return None
        inputs = (exported, recipe.fuse, order.calibration, CALIBRATION_TOKENS[recipe.quantize], order.job.threads)
        return steps.stage("Calibrating", f"{STAGES}:calibrate", *inputs)

    def compress(self, steps: Steps, order: Order, exported: Entry) -> Entry:
        ranges = self.calibrate(steps, order, exported)
        title = "Writing the file" if order.recipe.quantize == "none" else "Quantizing"
        return steps.stage(title, f"{STAGES}:compress", exported, quantization(order.recipe), ranges)

    def sensitivity(self, steps: Steps, order: Order) -> Entry:
        """For a recipe without quantization, this is the error that dynamic INT8 would bring."""
        if order.recipe.quantize == "none":
            order = replace(order, recipe=order.recipe.replace(quantize="int8-dynamic").resolved())
        exported = self.export(steps, order)
        recipe, ranges = quantization(order.recipe.replace(keep_float=())), self.calibrate(steps, order, exported)
        inputs = (exported, recipe, ranges, order.calibration, order.job.threads)
        return steps.stage("Quantizing one layer at a time", f"{STAGES}:analyse", *inputs)

    def open(self, path: Path, threads: int) -> "Runner":
        from workbench.graph.runtime import open_session, runner

        return runner(open_session(path, threads))

    def inputs(self, path: Path) -> dict[str, str | None]:
        from workbench.graph import foreign

        return {value.name: value.dtype.numpy().name for value in foreign.inputs_of(foreign.load(path).graph)}

    def intermediates(self, path: Path, batch: "Batch") -> "Iterable[np.ndarray]":
        from workbench.graph.runtime import intermediates

        return (array for _, array in intermediates(path, batch))

    def profile(self, folder: Path, batch: "Batch", threads: int, scratch: Path) -> dict[str, Any]:
        from workbench.graph.profile import time_nodes

        return time_nodes(folder, batch, threads, scratch)
