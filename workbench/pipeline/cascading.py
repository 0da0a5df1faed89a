"""Puts a small model in front of the finished file, and measures what each threshold would give."""

from collections import Counter
from pathlib import Path

import numpy as np

from workbench.cascade import gate
from workbench.checkpoints import Config, ModelFiles, saved_config
from workbench.core import Cascade, CascadePoint, ExamplesFile, WorkbenchError
from workbench.engine import Output, stage
from workbench.inputs import MASK, Encoded
from workbench.inputs.tokens import Tokens
from workbench.measure import cascade, quality
from workbench.pipeline.loading import Description, Model
from workbench.pipeline.measuring import original_answers
from workbench.pipeline.transforming import supply
from workbench.pipeline.transforms.base import Need, Teacher
from workbench.targets import Written
from workbench.targets.onnx import Onnx
from workbench.tasks import Task
from workbench.workspace import Run, Session

ABOUT = "A tiny model answers the easy texts."
FEWEST_ROWS = 100
SHARES = tuple(step / 20 for step in range(20))
"""The shares at which the curve of quality against speed is measured."""
CHECKED_BATCHES = 4
CHECKED_ROWS = 16


def obstacle(config: Config, task: Task) -> str | None:
    """Return why a model with this config cannot have a cascade, or None if it can."""
    if not config:
        return "A cascade needs a checkpoint, given by its name or its folder."
    if not task.can_cascade:
        return "A cascade is for classifiers of texts."
    if not task.scorer.label_names(config):
        return "A cascade needs a model that gives each text one label."
    return None


def obstacle_of(model: Model) -> str | None:
    job = model.job
    reason = obstacle(saved_config(job.model.folder) if job.model.kind == "checkpoint" else {}, model.task)
    if reason:
        return reason
    if MASK not in model.task.inputs.load(model.original.folder).axes:
        return "A cascade needs a model that takes an attention mask."
    if job.calibration.count < FEWEST_ROWS:
        return f"A cascade learns from {FEWEST_ROWS} or more calibration rows, and there are {job.calibration.count}."
    return None


def require_possible(model: Model) -> None:
    reason = model.recipe.cascade and obstacle_of(model)
    if reason:
        raise WorkbenchError(f"{reason} Leave the cascade out.")


def add_cascade(session: Session, model: Model, large: Written, run: Run) -> tuple[Written, Run]:
    """Return the file with a student in front of it, if the recipe asks for one, and the run with its figures."""
    recipe = model.recipe
    if not recipe.cascade:
        return large, run
    teacher = supply(session, model, Need.TEACHER).teacher
    assert teacher
    student = teach(session, teacher, model.task, model.calibration, recipe.cascade_tokens)
    threshold = gate.threshold(student.confidences, recipe.cascade)
    joined = join(session, large, student, threshold, model.original, model.data)

    both = ask_both(session, large, student, model.data, model.job.threads)
    rows = session.file_of(model.job.data)
    curve = score_shares(session, both, student, model.task, model.original, rows, original_answers(session, model))
    answers = both.load()
    measured = Cascade(
        early=answers.early(threshold),
        unfamiliar=1 - answers.early(gate.UNFAMILIAR),
        time=answers.time(threshold),
        slow_time=answers.time(np.inf),
        curve=curve.points,
    )
    return joined, run.replace(cascade=measured)


class Taught(Output):
    confidences: list[float]
    """The student's confidence in calibration rows that it was not trained on."""


@stage("Training the small model", torch=True, per_cpu=True)
def teach(out: Path, teacher: Teacher, task: Task, calibration: Encoded, tokens: int) -> Taught:
    """One student serves every share, and every large model that is made from the same original."""
    from workbench.cascade.fitting import fit
    from workbench.models.loading import load
    from workbench.prune.hooks import flushing_denormals

    original = load(teacher.original, task, None)
    table = original.model.get_input_embeddings().weight.detach()
    answer = Onnx().load(teacher.quick.folder, threads=1) if teacher.quick else original.run
    del original
    with flushing_denormals():
        return Taught(confidences=fit(table, answer, Tokens.load(calibration.folder), tokens, out))


@stage("Joining the two models")
def join(out: Path, large: Written, student: Taught, threshold: float, example: Encoded, data: Encoded) -> Written:
    """Write the one file, and check it on batches of many shapes and on real rows."""
    import onnx_ir as ir

    from workbench.cascade import graph
    from workbench.graph import files, subgraphs

    model = ir.load(large.folder / files.MODEL)
    subgraphs.link(model)
    graph.join(model, student.folder, threshold)
    layers = large.layers | {graph.LAYER_NAME: files.bytes_by_layer(model.graph)[graph.LAYER_NAME]}
    operators = Counter(node.op_type for node in model.graph.all_nodes())
    names = tuple(files.save(model, out))
    del model

    rows = Tokens.load(data.folder)
    groups = rows.in_order(CHECKED_ROWS)[:CHECKED_BATCHES] + rows.in_order(1)[:CHECKED_ROWS]
    real = [rows.batch(group) for group in groups]
    runners = Onnx().load(out, 1), graph.open_student(student.folder, 1), Onnx().load(large.folder, 1)
    cascade.check_routing(*runners, threshold, Tokens.load(example.folder).probes() + real)
    described = large.model_dump(include={"findings", "oldest_runtime"})
    return Written(files=names, layers=layers, operators=operators, **described)


class BothAnswers(Output):
    def load(self) -> cascade.Answers:
        with np.load(self.folder / "answers.npz") as arrays:
            return cascade.Answers(**arrays)


@stage("Asking both models about every row", timed=True)
def ask_both(out: Path, large: Written, student: Taught, data: Encoded, threads: int) -> BothAnswers:
    from workbench.cascade.graph import open_student

    runners = open_student(student.folder, threads), Onnx().load(large.folder, threads)
    np.savez(out / "answers.npz", **cascade.ask_both(*runners, Tokens.load(data.folder))._asdict())
    return BothAnswers()


class Curve(Output):
    points: tuple[CascadePoint, ...]


@stage("Scoring each threshold")
def score_shares(
    out: Path, both: BothAnswers, student: Taught, task: Task, original: Description, rows: ExamplesFile, wanted: Output
) -> Curve:
    answers = both.load()
    examples = rows.load()
    files = ModelFiles(original.folder / "files")
    with np.load(wanted.folder / quality.OUTPUTS) as saved:
        theirs = [saved[str(row)] for row in range(len(answers.large))]
    points = []
    for share in SHARES:
        threshold = gate.threshold(student.confidences, share)
        scored = task.scorer.score(zip(answers.logits(threshold), theirs, strict=True), examples, files)
        early = answers.early(threshold)
        points.append(CascadePoint(share=share, early=early, time=answers.time(threshold), quality=scored.quality))
    return Curve(points=tuple(points))
