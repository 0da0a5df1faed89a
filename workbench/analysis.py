"""A run, layer by layer: bytes, time, and sensitivity to quantization."""

from workbench import pipeline
from workbench.recipe import Recipe
from workbench.run import Job, Layer
from workbench.steps import Steps
from workbench.targets.onnx import Onnx


def layers(steps: Steps, job: Job, recipe: Recipe) -> list[Layer]:
    order = pipeline.prepare(steps, job, recipe)
    found = Onnx().sensitivity(steps, order).result
    costs = Onnx().profile(steps, order, pipeline.timing_length(steps, job)).result
    return [
        Layer(
            name=name,
            size_bytes=costs["bytes"].get(name, 0),
            time_ms=costs["layers"].get(name, 0),
            error=error,
            **found["histograms"].get(name, {}),
        )
        for name, error in sorted(found["errors"].items(), key=lambda item: -item[1])
    ]
