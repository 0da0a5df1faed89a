"""Answers one typed text with the original and with a run. Its worker stays up, so both stay loaded."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from workbench.recipe import Recipe
from workbench.run import Job
from workbench.targets import TARGETS
from workbench.tasks import TASKS, read_config
from workbench.tasks.encode import encode
from workbench.tasks.examples import Examples
from workbench.tasks.original import open_original

_original = lru_cache(maxsize=1)(open_original)


@lru_cache(maxsize=1)
def _export(target: str, folder: Path, threads: int) -> Any:
    return TARGETS[target].load(folder, threads)


def predict(job: Job, recipe: Recipe, folder: Path, text: str, pair: str | None) -> dict[str, dict[str, float]]:
    tokens, _ = encode(job.model.folder, job.task, Examples(texts=[text], pairs=[pair] if pair else None))
    tokens = tokens.pinned(*TARGETS[recipe.target].fixed_shape(recipe))
    task, config = TASKS[job.task], read_config(job.model.folder)
    runners = {"original": _original(job.model, job.task), "run": _export(recipe.target, folder, job.threads)}
    outputs = {name: task.trim(run(tokens.batch([0]))[0], tokens.lengths[0]) for name, run in runners.items()}
    return {name: task.describe(output, outputs["original"], config) for name, output in outputs.items()}
