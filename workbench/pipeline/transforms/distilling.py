"""Distillation from the original, as a transform."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from workbench.core import Finding, Recipe, Source, StageFailed, Training, WorkbenchError
from workbench.engine import Output, stage
from workbench.pipeline.exporting import export, quantize, verify
from workbench.pipeline.loading import Model
from workbench.pipeline.transforms.base import Fitting, Transform, with_weights
from workbench.targets import TARGETS, Written
from workbench.workspace import Session

TEACHER = Recipe(quantize="int8-dynamic")


class Distillation(Transform):
    about = "Trains it to answer as the original does."

    def wanted(self, recipe: Recipe) -> bool:
        return recipe.distill_tokens > 0 and recipe.removes_weights

    def check(self, model: Model) -> None:
        if model.task.inputs.unit != "tokens":
            raise WorkbenchError("Distillation makes up text, so it needs a checkpoint with a tokenizer. Leave it out.")
        if model.job.calibration.count < 2:
            raise WorkbenchError("Distillation needs two or more calibration rows, as it keeps some back for a test.")

    def apply(self, session: Session, model: Model) -> Model:
        original = model.job.model.model_copy(update={"repairs": model.weights.repairs})
        student = Fitting(model.weights, model.task, model.calibration, model.calibration.total_length)
        teacher = _quick_teacher(session, replace(model, weights=original))
        result = distill(session, student, original, teacher, model.recipe.distill_tokens)
        model = replace(model, training=result.training)
        training = result.training
        change = f"On rows that it did not train on, the loss went from {training.before:.3g} to {training.after:.3g}."
        if not training.kept:
            message = f"Distillation did not help, so its result was not kept. {change}"
            note = Finding.warning("distillation", message, "Give more calibration text, or more distill_tokens.")
            return replace(model, findings=(*model.findings, note))
        note = Finding.info("distillation", f"The model was trained on {training.tokens:,} made-up tokens. {change}")
        return with_weights(replace(model, findings=(*model.findings, note)), result)


def _quick_teacher(session: Session, model: Model) -> Written | None:
    """Return the original as a verified INT8 file, which answers several times sooner, or None if that fails."""
    model = replace(model, recipe=TEACHER.replace(repairs=model.recipe.repairs).resolved())
    with suppress(StageFailed):
        exported = export(session, model)
        verify(session, model, exported)
        return quantize(session, model, exported)
    return None


class Distilled(Output):
    training: Training


@stage("Distilling", torch=True, per_cpu=True)
def distill(out: Path, student: Fitting, original: Source, teacher: Written | None, tokens: int) -> Distilled:
    """Train the student on the teacher's answers, and save it if that brought it closer to the original."""
    import torch

    from workbench.models.loading import load, save
    from workbench.prune import distillation

    training, testing = student.task.inputs.load(student.calibration.folder).split(distillation.TEST_LENGTH)
    module = load(original, student.task, None)
    test = distillation.held_out(module, testing)
    answer = TARGETS["onnx"].load(teacher.folder, torch.get_num_threads()) if teacher else module.run
    module = load(student.source, student.task)
    result = distillation.distill(module, answer, training, test, tokens)
    if result.kept:
        save(module, out, {})
    return Distilled(training=result)
