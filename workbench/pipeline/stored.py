"""Finds the stored run that a recipe would give. It reads no data and loads no model, so a slider can wait for it."""

import os
from pathlib import Path

from workbench import data
from workbench.core import Recipe, Rows, WorkbenchError
from workbench.core.folders import files_in
from workbench.core.job import DERIVED, SAMPLE, SET_ASIDE, TRAINING
from workbench.engine import machine
from workbench.measure import own_metric
from workbench.pipeline.defaults import with_defaults
from workbench.pipeline.settings import READ_OPTIONS, Settings
from workbench.tasks import TASKS, task_named
from workbench.workspace import Run

FILLED_IN = ("heads", "neurons", "keep_8bit", "repairs")
"""The fields that a run fills in for itself if its recipe leaves them out."""


def find(runs: list[Run], settings: Settings, recipe: Recipe) -> Run | None:
    """Return the newest run of this recipe and these settings, unless a file that it was made from has changed."""
    given = (settings.model, settings.tokenizer, settings.data, settings.calibration)
    if not all(isinstance(each, str | os.PathLike | None) for each in given):
        return None  # an object in memory may have changed, and only reading it would tell
    for run in reversed(runs):
        is_plain = run.ok and not (run.mended or run.trials or run.untrusted or run.lacks_weights)
        if is_plain and _has_recipe(run, recipe) and _has_settings(run, settings):
            is_current = all(_last_changed(each) < run.created.timestamp() for each in given if each)
            return run if is_current else None
    return None


def _has_recipe(run: Run, recipe: Recipe) -> bool:
    try:
        asked = with_defaults(recipe, run.job.model, TASKS[run.job.task]).resolved()
    except (KeyError, WorkbenchError):  # its task was added by the user, or its model is gone
        return False
    left_open = {name for name in FILLED_IN if not getattr(asked, name)}
    if asked.target == "tvm" and not asked.lengths:
        left_open.add("lengths")
    return asked.model_dump(exclude=left_open) == run.recipe.model_dump(exclude=left_open)


def _has_settings(run: Run, settings: Settings) -> bool:
    job = run.job
    threads = settings.threads or machine.cpu_count()
    tokenizer = os.fspath(settings.tokenizer) if settings.tokenizer else None
    chosen = {name for name in READ_OPTIONS if getattr(settings, name) not in (None, {})}
    return (
        job.model.name == settings.model.strip()
        and (job.model.tokenizer and job.model.tokenizer.name) == tokenizer
        and job.model.prefix == settings.spaced_prefix
        and (job.batch_size, job.length, job.threads) == (settings.batch_size, settings.length, threads)
        and (not settings.task or task_named(settings.task).name == job.task)
        and job.metric == own_metric.identify(settings.metric)
        and job.data.part is None
        and job.data.name == data.name_of(settings.data)
        and _given_name(job.calibration) == data.name_of(settings.calibration)
        and job.data.options == settings.read_options(job.model, TASKS[job.task]).model_dump(include=chosen)
    )


def _given_name(calibration: Rows) -> str:
    """Return the name of the calibration data that the user gave, which is the sample's if there was none."""
    return SAMPLE if calibration.part in (DERIVED, SET_ASIDE, TRAINING) else calibration.name


def _last_changed(name: str | os.PathLike[str]) -> float:
    """Return when a file or anything in a folder was last touched, or 0 for a name on the Hub."""
    path = Path(name).expanduser()
    if not path.exists():
        return 0
    inside = [path / file for file in files_in(path)] if path.is_dir() else []
    return max(max(file.stat().st_mtime, file.stat().st_ctime) for file in (path, *inside))
