"""Answers one typed text with the original and with a run. Its worker stays up, so both stay loaded."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from workbench.measure.cases import CASES, load_cases
from workbench.recipe import Recipe
from workbench.run import Job
from workbench.targets import TARGETS
from workbench.tasks import TASKS
from workbench.tasks.base import Files
from workbench.tasks.encode import encode
from workbench.tasks.examples import Examples
from workbench.tasks.original import open_original

_original = lru_cache(maxsize=1)(open_original)


@lru_cache(maxsize=1)
def _export(target: str, folder: Path, threads: int) -> Any:
    return TARGETS[target].load(folder, threads)


def predict(job: Job, recipe: Recipe, folder: Path, text: str, pair: str | None) -> dict[str, dict[str, float]]:
    """A module has no tokenizer, and answers its example inputs."""
    task, asked = TASKS[job.task], Examples(texts=[text], pairs=[pair] if pair else None)
    runners = {"original": _original(job.model, job.task), "run": _export(recipe.target, folder, job.threads)}
    if job.task == "module":
        rows = {name: [run(load_cases(folder / CASES)[0][0])] for name, run in runners.items()}
    else:
        tokens = encode(job.model, job.task, asked)[0].pinned(*TARGETS[recipe.target].fixed_shape(recipe))
        rows = {
            name: [task.glance(run(tokens.batch([i]))[0], n, tokens.key(i)) for i, n in enumerate(tokens.lengths)]
            for name, run in runners.items()
        }
    return {name: task.describe(each, rows["original"], asked, Files(folder)) for name, each in rows.items()}
