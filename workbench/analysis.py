"""A run, layer by layer: bytes, time, and sensitivity to quantization."""

import json
from pathlib import Path

from workbench import preparing
from workbench.cache import digest
from workbench.recipe import Recipe
from workbench.run import Job, Layer, Run
from workbench.steps import Steps
from workbench.store import write_atomically
from workbench.targets.onnx import Onnx

MEASURED = ".measured.json"


def layers(steps: Steps, job: Job, recipe: Recipe, keep_in: Path | None = None) -> list[Layer]:
    """On the recipe's ONNX export, whatever its target. What the graph's view shows is kept in the folder given."""
    onnx, order = Onnx(), preparing.prepare(steps, job, recipe.replace(target="onnx"))
    found = onnx.sensitivity(steps, order).result
    built = onnx.compress(steps, order, onnx.export(steps, order))
    shape = (job.batch_size, preparing.timing_length(steps, job), job.threads)
    times = steps.stage("Profiling", "measure.profile:profile", onnx.name, built, order.example, *shape, per_cpu=True)
    if keep_in:
        measured = {"errors": found["errors"], "nodes": times.result["nodes"]}
        write_atomically(keep_in / MEASURED, json.dumps(measured).encode())
    return [
        Layer(
            name=name,
            size_bytes=built.result["layers"].get(name, 0),
            time_ms=times.result["layers"].get(name, 0),
            error=error,
            **found["histograms"].get(name, {}),
        )
        for name, error in sorted(found["errors"].items(), key=lambda item: -item[1])
    ]


def view(run: Run, section: str | None) -> Path:
    """An ONNX run's graph for Netron, with what has been measured, and cut down to one section if it is named."""
    from workbench.graph.view import write_view

    measured = json.loads(path.read_bytes()) if (path := run.folder / MEASURED).exists() else {}
    if not (measured or section):
        return run.folder / Onnx.outline
    out = run.folder / ".views" / digest(measured, section) / Onnx.outline
    out.parent.mkdir(parents=True, exist_ok=True)
    write_view(run.folder / Onnx.outline, out, measured, section)
    return out
