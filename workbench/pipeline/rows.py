"""Keeps the rows that a run is fitted on apart from those that it is scored on."""

from workbench.checkpoints import saved_config
from workbench.core import Examples, Finding, Job, Recipe, Rows, WorkbenchError
from workbench.core.job import DERIVED, FITTING, SAMPLE, SET_ASIDE, TRAINING
from workbench.data import ReadOptions, sources
from workbench.data.parts import distinct, stratified, without
from workbench.inputs import collection
from workbench.tasks import TASKS, Task
from workbench.workspace import Session

SHARE = 0.25
MIN_SET_ASIDE = 30
MAX_SET_ASIDE = 2000
MIN_TEXTS_TO_DIVIDE = 2 * MIN_SET_ASIDE
MIN_FILES_TO_DIVIDE = 30
"""It is lower than for texts, because the bundled sample that would be used instead has only a few files."""

# The codes of the notes that are made here.
FITTED_ON = "fitted-on"
IN_BOTH = "rows-in-both"
GIVE_CALIBRATION = "Give other rows as calibration to score on all of the data."


def kept_apart(session: Session, job: Job, recipe: Recipe) -> Job:
    """Return the job with the rows that this recipe is to be fitted and scored on.

    The job may be a stored run's, whose rows were chosen for another recipe. They are then chosen afresh.
    """
    if (
        not TASKS[job.task].reader.reads_data or job.calibration.part == FITTING
    ):  # a search has divided its rows already
        return job
    if not all(session.store.path_of(rows).exists() for rows in _needed(job)):
        return job  # the stage that needs the rows asks for them
    job = _without_shared_rows(session, _undivided(session, job))
    if _has_own_calibration(job):
        if job.calibration.part == TRAINING and recipe.is_fitted:
            count = job.calibration.count
            return _noted(job, f"This run was fitted on {count:,} rows of the training split, and scored on another.")
        return job
    return _from_data_alone(session, job, recipe)


def _without_shared_rows(session: Session, job: Job) -> Job:
    """Return the job without those calibration rows that are also scored. If few are left, the data stands alone."""
    if not _has_own_calibration(job):
        return job
    given = session.file_of(job.calibration).load()
    scored = session.file_of(job.data).load()
    rest = without(given, _off_limits(scored))
    shared = len(given.texts) - len(rest.texts)
    if not shared:
        return job
    message = f"{shared:,} of the {len(given.texts):,} calibration rows are also scored, so they were not fitted on."
    if len(rest.texts) < min(MIN_SET_ASIDE, shared):
        message += " That leaves too few, so the run goes by the data alone."
        calibration = sources.calibration_from(session, job.data, TASKS[job.task])
    else:
        kept = sources.keep(session, job.calibration.name, rest)
        calibration = job.calibration.model_copy(update={"digest": kept.digest, "count": kept.count})
    return job.model_copy(update={"calibration": calibration, "notes": (*job.notes, Finding.info(IN_BOTH, message))})


def _has_own_calibration(job: Job) -> bool:
    """Return whether the user gave rows to fit on: as calibration, or as the data's training split."""
    return job.calibration.part not in (DERIVED, SET_ASIDE) and job.calibration.name != SAMPLE


def _needed(job: Job) -> list[Rows]:
    """Return the rows that must be in the workspace to choose again."""
    return [job.data.undivided(), job.calibration] if _has_own_calibration(job) else [job.data.undivided()]


def _undivided(session: Session, job: Job) -> Job:
    data = job.data.undivided()
    if job.data.whole:
        whole = session.file_of(data).load()
        data = data.model_copy(update={"count": len(whole.texts), "queries": len(whole.queries)})
    notes = tuple(note for note in job.notes if note.code != FITTED_ON)
    return job.model_copy(update={"data": data, "notes": notes})


def _from_data_alone(session: Session, job: Job, recipe: Recipe) -> Job:
    task = TASKS[job.task]
    scored = session.file_of(job.data).load()
    is_sample = job.data.name == SAMPLE
    if scored.queries and not _has_made_up_queries(scored):
        documents = without(task.reader.for_calibration(scored), _off_limits(scored))
        if documents.texts:
            job = job.model_copy(update={"calibration": sources.keep(session, job.data.name, documents, DERIVED)})
            message = "This run was fitted on the data's documents, and on no query or judgement."
            return _noted(job, message) if recipe.is_fitted else job

    only_smooths = recipe.is_fitted and not recipe.model_copy(update={"smooth": False}).is_fitted
    if recipe.is_fitted and not only_smooths and not is_sample:
        divided = _divided(session, job, scored)
        if divided:
            return divided

    sample = _bundled_sample(session, job, scored)
    if sample:
        job = job.model_copy(update={"calibration": sample})
        if is_sample or not recipe.is_fitted:
            return job
        if only_smooths:
            return _noted(job, "Smoothing was fitted on the bundled sample, so that all of the data is scored.")
        message = "The data has too few rows to set some aside, so this run was fitted on the bundled sample."
        return _noted(job, message, "Give more rows, or give others as calibration.")
    if not recipe.is_fitted:
        return job.model_copy(update={"calibration": sources.calibration_from(session, job.data, task)})
    divided = _divided(session, job, scored)
    if not divided:
        raise WorkbenchError(
            "This recipe is fitted on data, and there are too few different rows to fit on some and score on others. "
            "Give more rows, or give others as calibration."
        )
    return divided


def _divided(session: Session, job: Job, whole: Examples) -> Job | None:
    """Return the job with a share of its rows set aside to fit on, or None if there are too few to divide."""
    task = TASKS[job.task]
    pool = distinct(whole)
    size = len(pool.texts)
    if size < _fewest_to_divide(task):
        return None
    count = min(max(int(SHARE * size), MIN_SET_ASIDE), size // 2, MAX_SET_ASIDE)
    aside, _ = stratified(pool, [count])
    scored = without(whole, aside)
    if whole.queries:
        scored = collection.with_remaining_queries(scored)
    fitted = without(task.reader.for_calibration(aside), _off_limits(scored))
    if not fitted.texts or (whole.queries and not scored.queries):
        return None

    kept = sources.keep(session, job.data.name, scored)
    part = {"digest": kept.digest, "count": kept.count, "queries": kept.queries, "whole": job.data.digest}
    calibration = sources.keep(session, job.data.name, fitted, SET_ASIDE)
    job = job.model_copy(update={"data": job.data.model_copy(update=part), "calibration": calibration})
    message = f"{count:,} of the data's {len(whole.texts):,} rows were set aside at random to fit on, "
    message += f"and this run was scored on {kept.count:,} others."
    repeats = len(whole.texts) - count - kept.count
    if repeats:
        message += f" The remaining {repeats:,} repeat a row that was fitted on."
    return _noted(job, message, GIVE_CALIBRATION)


def _bundled_sample(session: Session, job: Job, scored: Examples) -> Rows | None:
    """Return the task's calibration sample without any row that is scored, or None if it has none."""
    task = TASKS[job.task]
    if not _has_sample(task):
        return None
    names = task.scorer.label_names(saved_config(job.model.folder))
    options = ReadOptions(task=task, names=names, role="calibration", labelled=False, max_rows=task.reader.most_rows)
    sample = without(sources.examples(session, None, options).examples, _off_limits(scored))
    return sources.keep(session, SAMPLE, sample) if sample.texts else None


def _has_sample(task: Task) -> bool:
    """Return whether the bundled texts or files can become this task's inputs. A module's tensors cannot."""
    return task.inputs.unit == "tokens" or bool(task.reader.media)


def _fewest_to_divide(task: Task) -> int:
    if not _has_sample(task):
        return 2
    return MIN_FILES_TO_DIVIDE if task.reader.media else MIN_TEXTS_TO_DIVIDE


def _has_made_up_queries(scored: Examples) -> bool:
    return all(query.source and not query.judged for query in scored.queries)


def _off_limits(scored: Examples) -> Examples:
    """Return what may not be fitted on. Of a collection, that is the queries and the documents that they come from."""
    if not scored.queries:
        return scored
    queries = [query.text for query in scored.queries]
    return Examples(texts=queries + scored.texts if _has_made_up_queries(scored) else queries)


def _noted(job: Job, message: str, fix: str = "") -> Job:
    return job.model_copy(update={"notes": (*job.notes, Finding.info(FITTED_ON, message, fix))})
