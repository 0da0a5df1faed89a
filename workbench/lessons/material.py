"""Real weights, activations and timings for a lesson. They are fetched in a worker, so the kernel stays small."""

from pathlib import Path

import numpy as np

from workbench import preparing
from workbench.bench import Workbench
from workbench.jobs import DEFAULT_MODEL
from workbench.run import Run

SENTIMENT, SMALL = DEFAULT_MODEL, "sentence-transformers/all-MiniLM-L6-v2"
STAGES = "tasks.specimens"


def layer(bench: Workbench, name: str, tokens: int = 300) -> tuple[np.ndarray, np.ndarray]:
    """What enters a linear layer on the calibration text, as tokens by inputs; and its weight, as outputs by inputs."""
    with bench.working() as steps:
        job = bench.settings.job(steps)
        inputs = (job.model, job.task, preparing.tokenize(steps, job, job.calibration), name, tokens)
        with np.load(steps.stage("Watching", f"{STAGES}:watch", *inputs, torch=True).folder / "layer.npz") as arrays:
            return arrays["x"], arrays["weight"]


def with_outliers(bench: Workbench, size: float = 1000) -> Path:
    """A copy of a DistilBERT that gives the same answers, with a few channels of one layer's input this much larger."""
    with bench.working() as steps:
        folder = bench.store.folder / "uploads" / "with-outliers"  # runs refer to it, so it is not in the cache
        steps.call("Planting", f"{STAGES}:plant", folder, bench.settings.job(steps).model, size)
    return folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder


def timings(bench: Workbench, run: Run, count: int = 200) -> np.ndarray:
    """The milliseconds of each of so many calls, from the first after loading."""
    with bench.working() as steps:
        return steps.call("Timing", f"{STAGES}:time_calls", run.recipe.target, run.folder, run.job.threads, count)
