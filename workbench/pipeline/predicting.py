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
) -> tuple[dict[str, dict[str, float]], list[str]]:
    """Return both answers as numbers by name, and a note for each model that read only part of the text."""
    from workbench.measure.original import Original

    answer = partial(task.ask, model=job.model, asked=asked, example=load_cases(folder / CASES)[0][0])
    files = ModelFiles(folder)
    original = answer(Original(job.model, task).run, shape=FixedShape())
    if KEPT.get("run folder") != folder:
        KEPT.update({"run folder": folder, "run": target.load(folder, job.threads)})
    both = list(task.completed(zip(answer(KEPT["run"], shape=shape), original, strict=True), files))
    ours, original = ([pair[side] for pair in both] for side in (0, 1))
    answers = {name: task.describe(x, original, asked, files) for name, x in (("original", original), ("run", ours))}
    return answers, _cuts(job, task, shape, asked) if task.inputs.unit == "tokens" else []


def _cuts(job: Job, task: Task, shape: FixedShape, asked: Examples) -> list[str]:
    inputs, findings = task.encode(job.model, asked)
    notes = [f"The text was cut to {inputs.max_length} {inputs.unit} for both models."] * bool(findings)
    read = max(inputs.pinned(shape).lengths)
    if read < max(inputs.lengths):
        notes.append(f"The text has {max(inputs.lengths)} {inputs.unit}, and was cut to this run's length of {read}.")
    return notes
