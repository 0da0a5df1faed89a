"""Answers one question with the original and with a run. It is called in a worker, where both stay loaded."""

import re
from pathlib import Path

from workbench.checkpoints import ModelFiles
from workbench.core import Examples, Job
from workbench.engine.worker import KEPT
from workbench.inputs import FixedShape
from workbench.inputs.reader import Question
from workbench.measure.verification import CASES, load_cases
from workbench.targets import Target
from workbench.tasks import Task


def predict(
    job: Job, task: Task, target: Target, shape: FixedShape, folder: Path, asked: Examples
) -> tuple[dict[str, dict[str, float]], list[str]]:
    """Return both answers as numbers by name, and a note for each model that read only part of the text."""
    from workbench.measure.original import Original

    example, _ = load_cases(folder / CASES)[0]
    files = ModelFiles(folder)
    original = task.ask(Original(job.model, task).answer, job.model, Question(asked, FixedShape(), example))
    if KEPT.get("run folder") != folder:
        KEPT.update({"run folder": folder, "run": target.load_answerer(task, folder, job.threads)})
    ours = task.ask(KEPT["run"], job.model, Question(asked, shape, example))
    both = list(task.scorer.completed(zip(ours, original, strict=True), files))
    ours = [output for output, _ in both]
    original = [output for _, output in both]
    answers = {
        name: task.scorer.describe(x, original, asked, files) for name, x in (("original", original), ("run", ours))
    }
    return answers, _cuts(job, task, shape, asked) if task.inputs.unit == "tokens" else []


def words_of(answer: dict[str, float]) -> list[str]:
    """Return the words of an encoder-decoder's answer, each with the space before it."""
    (text,) = answer
    return re.findall(r"\s*\S+", text)


def _cuts(job: Job, task: Task, shape: FixedShape, asked: Examples) -> list[str]:
    inputs, findings = task.encode(job.model, asked)
    notes = [f"The text was cut to {inputs.max_length} {inputs.unit} for both models."] if findings else []
    read = max(inputs.pinned(shape).lengths)
    if read < max(inputs.lengths):
        notes.append(f"The text has {max(inputs.lengths)} {inputs.unit}, and was cut to this run's length of {read}.")
    return notes


def answered_by(job: Job, task: Task, folder: Path, asked: Examples) -> str:
    """Return which of a cascade's two models answers the text."""
    from workbench.cascade.graph import open_router

    inputs, _ = task.encode(job.model, asked)
    return "large" if open_router(folder)(inputs.batch([0]))[0] else "small"
