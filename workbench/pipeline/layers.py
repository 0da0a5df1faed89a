"""A run, layer by layer: bytes, time, and sensitivity to quantization."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from workbench.core import Job, Layer, Recipe
from workbench.engine import Output, digest, stage
from workbench.inputs import Batch, Encoded
from workbench.pipeline.exporting import calibrate, export, fitted_to_shape, quantize
from workbench.pipeline.loading import Model, load
from workbench.pipeline.transforming import transform
from workbench.targets import Profile, Target, Written
from workbench.targets.onnx import Onnx
from workbench.tasks import Task
from workbench.workspace import Run, Session
from workbench.workspace.store import MEASURED, write_atomically

SENSITIVITY_LENGTH = 200
"""The total length of the calibration examples that sensitivity is measured on."""


@dataclass(frozen=True)
class Workload:
    """The batch and the threads that a model is timed with."""

    task: Task
    example: Encoded
    batch_size: int
    length: int
    threads: int

    @classmethod
    def of(cls, session: Session, model: Model) -> "Workload":
        example = fitted_to_shape(session, model, model.original)
        return cls(model.task, example, model.job.batch_size, model.timed_length, model.job.threads)

    def batch(self) -> Batch:
        return self.task.inputs.load(self.example.folder).shaped([self.length] * self.batch_size)


def analyse_layers(session: Session, job: Job, recipe: Recipe, keep_in: Path | None = None) -> list[Layer]:
    """Return the layers of the recipe's ONNX export, whatever its target, the most sensitive first.

    For a recipe without quantization, the error is what INT8 would bring. What Netron is to show of the
    measurements is written to `keep_in`.
    """
    model = transform(session, load(session, job, recipe.replace(target="onnx")))
    exported = export(session, model)
    data = fitted_to_shape(session, model, model.calibration)
    int8 = "int8-static" if model.original.convolutional else "int8-dynamic"
    tried = model.recipe.replace(quantize=int8) if recipe.quantize == "none" else model.recipe
    tried = tried.replace(keep_float=(), rounding="nearest", keep_8bit=None).resolved().without_pruning()
    ranges = calibrate(session, replace(model, recipe=tried), exported)
    found = quantize_each(session, exported, tried, ranges, model.task, data, job.threads)
    built = quantize(session, model, exported)
    times = profile(session, model.target, built, Workload.of(session, model))
    if keep_in:
        measured = {"errors": {layer.name: layer.error for layer in found.layers}, "nodes": times.nodes}
        write_atomically(keep_in / MEASURED, json.dumps(measured).encode())
    return [
        x.model_copy(update={"size_bytes": built.layers.get(x.name, 0), "time_ms": times.layers.get(x.name, 0)})
        for x in sorted(found.layers, key=lambda layer: -layer.error)
    ]


class Sensitivity(Output):
    layers: list[Layer]


@stage("Quantizing one layer at a time")
def quantize_each(
    out: Path, exported: Written, recipe: Recipe, ranges: Output | None, task: Task, data: Encoded, threads: int
) -> Sensitivity:
    """Measure each layer's error and its histograms."""
    from workbench.quantize.calibrate import load_ranges
    from workbench.quantize.histograms import histograms
    from workbench.quantize.sensitivity import sensitivity
    from workbench.targets.onnx.writing import float_graph

    seen = load_ranges(ranges.folder) if ranges else {}
    inputs = task.inputs.load(data.folder).head(SENSITIVITY_LENGTH)
    batches = [inputs.batch(group) for group in inputs.in_order(1)]
    by_layer = histograms(float_graph(exported, recipe.fuse)[0], exported.folder, recipe, seen, batches, threads)
    errors = sensitivity(float_graph(exported, recipe.fuse)[0], recipe, seen, batches, threads, out)
    layers = [Layer(name=x, size_bytes=0, time_ms=0, error=errors[x], **by_layer.get(x, {})) for x in errors]
    return Sensitivity(layers=layers)


@stage("Profiling", timed=True)
def profile(out: Path, target: Target, built: Written, workload: Workload) -> Profile:
    return target.profile(built.folder, workload.batch(), workload.threads, out)


def view(run: Run, section: str | None, file: str = Onnx.outline) -> Path:
    """Return the path of one of a run's graphs for Netron, with its measurements, cut down to `section` if given."""
    from workbench.graph.view import write_view

    path = run.folder / MEASURED
    measured = json.loads(path.read_bytes()) if path.exists() else {}
    if not (measured or section):
        return run.folder / file
    out = run.folder / ".views" / digest(measured, section) / file
    out.parent.mkdir(parents=True, exist_ok=True)
    write_view(run.folder / file, out, measured, section)
    return out
