"""Answers one question with the original and with a run. It is called in a worker, where both stay loaded."""

from pathlib import Path

from workbench.core import Examples, Job
from workbench.engine import digest
from workbench.measure.verification import CASES, load_cases
from workbench.targets import Target
from workbench.tasks import FixedShape, ModelFiles, Runner, Task

_loaded: dict[str, dict[str, Runner]] = {}


def predict(
    job: Job, task: Task, target: Target, shape: FixedShape, folder: Path, asked: Examples
) -> dict[str, dict[str, float]]:
    """Return both answers as numbers by name. `folder` is the run's."""
    from workbench.measure.original import Original

    if (key := digest(job.model, task, str(folder))) not in _loaded:
        _loaded.clear()
        _loaded[key] = {"original": Original(job.model, task).run, "run": target.load(folder, job.threads)}
    example = load_cases(folder / CASES)[0][0]
    rows = {name: task.ask(run, job.model, asked, shape, example) for name, run in _loaded[key].items()}
    return {name: task.describe(each, rows["original"], asked, ModelFiles(folder)) for name, each in rows.items()}
