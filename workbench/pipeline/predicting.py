"""Answers one question with the original and with a run. It is called in a worker, where both stay loaded."""

from functools import partial
from pathlib import Path

from workbench.core import Examples, Job
from workbench.engine.worker import KEPT
from workbench.measure.verification import CASES, load_cases
from workbench.targets import Target
from workbench.tasks import FixedShape, ModelFiles, Task


def predict(
    job: Job, task: Task, target: Target, shape: FixedShape, folder: Path, asked: Examples
) -> dict[str, dict[str, float]]:
    """Return both answers as numbers by name. `folder` is the run's."""
    from workbench.measure.original import Original

    answer = partial(task.ask, model=job.model, asked=asked, shape=shape, example=load_cases(folder / CASES)[0][0])
    rows = {"original": answer(Original(job.model, task).run)}
    if KEPT.get("run folder") != folder:
        KEPT.update({"run folder": folder, "run": target.load(folder, job.threads)})
    rows["run"] = answer(KEPT["run"])
    return {name: task.describe(each, rows["original"], asked, ModelFiles(folder)) for name, each in rows.items()}
