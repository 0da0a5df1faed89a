"""ONNX: export in float, tune the graph, verify it, and then quantize it."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.cache import Entry
from workbench.recipe import Recipe
from workbench.run import Verification
from workbench.steps import Steps
from workbench.targets.base import Order, Target

if TYPE_CHECKING:
    from workbench.measure.verify import Runner

STAGES = "targets.onnx.stages"
CALIBRATION_TOKENS = {"int8-dynamic": 1000, "int8-static": 4000}
"""Outliers sit in the same few channels in every text; a fixed range needs to have seen more."""


class Onnx(Target):
    name = "onnx"
    outline = "graph.onnx"

    def export(self, steps: Steps, order: Order) -> Entry:
        inputs = (order.weights, order.job.task, order.original)
        return steps.stage("Exporting to ONNX", "targets.onnx.export:export", *inputs, torch=True)

    def calibrate(self, steps: Steps, order: Order, exported: Entry) -> Entry | None:
        recipe = order.recipe
        if recipe.quantize != "int8-static" and not (recipe.quantize == "int8-dynamic" and recipe.smooth):
            return None
        inputs = (exported, recipe.fuse, order.calibration, CALIBRATION_TOKENS[recipe.quantize], order.job.threads)
        return steps.stage("Calibrating", f"{STAGES}:calibrate", *inputs)

    def build(self, steps: Steps, order: Order) -> tuple[Entry, Verification]:
        recipe = order.recipe
        steps.light.preload(f"workbench.{STAGES}")
        exported = self.export(steps, order)
        checked = steps.stage("Verifying", f"{STAGES}:check", exported, recipe.fuse, order.probes, order.job.threads)
        ranges = self.calibrate(steps, order, exported)
        title = "Writing the file" if recipe.quantize == "none" else "Quantizing"
        built = steps.stage(title, f"{STAGES}:compress", exported, _quantization(recipe), ranges)
        return built, Verification(**checked.result["verification"])

    def sensitivity(self, steps: Steps, order: Order) -> Entry:
        """For a recipe without quantization, this is the error that dynamic INT8 would bring."""
        if order.recipe.quantize == "none":
            order = replace(order, recipe=order.recipe.replace(quantize="int8-dynamic").resolved())
        exported = self.export(steps, order)
        recipe, ranges = _quantization(order.recipe.replace(keep_float=())), self.calibrate(steps, order, exported)
        inputs = (exported, recipe, ranges, order.calibration, order.job.threads)
        return steps.stage("Quantizing one layer at a time", f"{STAGES}:analyse", *inputs)

    def profile(self, steps: Steps, order: Order, length: int) -> Entry:
        inputs = (self.build(steps, order)[0], order.original, order.job.batch_size, length, order.job.threads)
        return steps.stage("Profiling", f"{STAGES}:profile", *inputs, per_cpu=True)

    def load(self, folder: Path, threads: int) -> "Runner":
        from workbench.graph.runtime import open_session, runner

        return runner(open_session(folder / "model.onnx", threads))


def _quantization(recipe: Recipe) -> Recipe:
    """Without the pruning fields: the exported graph already stands for those in a cache key."""
    return Recipe(**recipe.model_dump(exclude={"prune", "sparsity", "heads", "neurons", "calibration_tokens"}))
