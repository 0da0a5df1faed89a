"""Settles what a trace is of. Either of its two models may be a file, a run, a checkpoint or a live module."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from workbench.checkpoints.config import has_tokenizer
from workbench.core import Job, Recipe, Source, StageFailed, WorkbenchError
from workbench.models import live
from workbench.models.local import graph_source
from workbench.pipeline.loading import load
from workbench.pipeline.settings import Settings
from workbench.pipeline.tracing import Request
from workbench.targets.onnx import Onnx
from workbench.tasks import EMBEDDINGS, FEATURE_EXTRACTION, HEADLESS, TASKS, Task
from workbench.workspace import Run, Session


def as_model(given: Any) -> Any:
    """Return a run as the path of its file, a path as text, and anything else as it is."""
    if isinstance(given, Run):
        given.require_ok("trace")
        if given.recipe.target != Onnx.name:
            raise WorkbenchError("Only an ONNX run can be traced. Run the same recipe with the ONNX target.")
        return str(given.folder / Onnx.file)
    return os.fspath(given) if isinstance(given, os.PathLike) else given


def with_original(settings: Settings, original: Any) -> Settings:
    return settings if original is None else replace(settings, model=as_model(original), tokenizer=None)


def of_run(session: Session, settings: Settings, run: Run, original: Any) -> Request:
    is_as_given = run.job.model.is_graph and not (run.recipe.quantizes or run.mended)
    if original is not None:
        given = settings.model_of(session, run.job.model) if is_as_given else None
        return of_any(session, with_original(settings, original), str(given.folder / given.file) if given else run)
    if is_as_given:
        raise WorkbenchError("This run is of an ONNX file as it was given. Name the original that it was made from.")
    subject = _source(session, settings, run)
    return Request(settings.job_of(session, run.job), subject, repairs=run.recipe.repairs, run=run)


def of_any(session: Session, settings: Settings, subject: Any) -> Request:
    """Return the request to trace a subject against the settings' model, on their data."""
    job = settings.job(session)
    if live.is_module(subject):
        example = settings.example_inputs or _example_of(session, job)
        subject_job = Settings(subject, example_inputs=example, threads=settings.threads).job(session)
        return Request(job, subject_job.model, subject_job)
    source = _source(session, settings, subject)
    if not source.is_graph:
        if job.model.on_disk and not has_tokenizer(source.folder):
            tokenizer = job.model.tokenizer or settings.source(session, job.model.name, weights=False)
            source = source.model_copy(update={"tokenizer": tokenizer})
        return Request(job, source, job.model_copy(update={"model": source}))
    if settings.task is None and task_of_file(session, source.folder / source.file, job) is FEATURE_EXTRACTION:
        is_pooled_here = TASKS[job.task] is EMBEDDINGS  # as the original's folder says
        job = job if is_pooled_here else replace(settings, task=FEATURE_EXTRACTION.name).job(session)
    return Request(job, source)


def _source(session: Session, settings: Settings, subject: Any) -> Source:
    name = as_model(subject)
    if not isinstance(name, str):
        kind = type(subject).__name__
        raise WorkbenchError(f"The model to trace is a file, a folder, a Hub name, a run or a module, not a {kind}.")
    if isinstance(subject, Run):
        return graph_source(Path(name)).model_copy(update={"name": subject.name})
    return settings.source(session, name.strip())


def _example_of(session: Session, job: Job) -> dict[str, Any]:
    """Return the original's example as tensors, for a subject that is a module. Its owner has imported PyTorch."""
    import torch

    model = load(session, job, Recipe().resolved())
    return {name: torch.from_numpy(x) for name, x in model.task.inputs.load(model.original.folder).example().items()}


def task_of_file(session: Session, path: Path, job: Job) -> Task | None:
    """Return the task to compare by, if the file is a pretrained model's encoder with or without its pooling."""
    task = TASKS[job.task]
    if task.head.has_parts or (task not in HEADLESS and not task.head.predicts_tokens):
        return None
    try:
        name = session.call("Reading the graph", partial(_headless_task, path, task))
    except StageFailed:  # a file that cannot be read is explained later
        return None
    return TASKS[name] if name else None


def _headless_task(path: Path, task: Task) -> str | None:
    from workbench.graph import adapt, foreign

    outputs = {value.name for value in foreign.load(path).graph.outputs}
    if task.head.output in outputs:
        return None
    if outputs & set(adapt.HIDDEN_STATES):
        return FEATURE_EXTRACTION.name
    return EMBEDDINGS.name if EMBEDDINGS.head.output in outputs else None
