"""A search fits on one set of rows, chooses on a second, and reports on a third."""

import random
from typing import TYPE_CHECKING, NamedTuple

from workbench import data
from workbench.core import Examples, Finding, Job, Recipe, Rows, WorkbenchError
from workbench.core.job import CHOOSING, FITTING, REPORTING, TRAINING
from workbench.data import sources
from workbench.data.parts import distinct, stratified, without
from workbench.inputs import collection
from workbench.pipeline.rows import IN_BOTH, kept_apart
from workbench.tasks import TASKS
from workbench.workspace import Session

if TYPE_CHECKING:
    from workbench.pipeline.settings import Settings

FITTED = Recipe(quantize="int8-static")
"""It stands for every recipe that is fitted on rows of the user's own."""
MAX_CHARACTERS = 300_000
"""The most text that each trial is scored on, or long rows would leave no time for a second trial."""
MAX_TRIAL_DOCUMENTS = 2000
MAX_TRIAL_PAIRS = 1200
PREDICTED_PER_SECOND = 40
"""The characters that a language model is scored on, for each second of the budget. It predicts every token."""
MIN_ROWS = 12


class Pool(NamedTuple):
    """The rows that a search may fit and choose on, and the others that it reports on."""

    name: str
    examples: Examples
    reported: Rows
    notes: list[Finding]


def split(session: Session, settings: "Settings", seconds: float) -> tuple[Job, Job]:
    """Return the job that trials are judged on, and the job that the winner is reported on."""
    job = settings.job(session)
    task = TASKS[job.task]
    if not task.reader.reads_data:
        message = "The model has only example inputs, so the search fits, chooses and reports on the same rows."
        note = Finding.warning("too-few-rows", message, "Check the result on other inputs.")
        return job, job.model_copy(update={"notes": (*job.notes, note)})
    if job.data.queries:
        return _split_queries(session, job)
    name, pool, reported, notes = _pool(session, settings, job)
    if len(pool.texts) < MIN_ROWS:
        raise WorkbenchError(
            f"{name} leaves {len(pool.texts)} distinct rows to fit and choose on, apart from those reported on. "
            f"A search needs at least {MIN_ROWS}, and does well with a few thousand."
        )
    characters = sum(map(len, (*pool.texts, *(pool.pairs or ())))) / len(pool.texts)
    affordable = seconds * PREDICTED_PER_SECOND if task.head.writes_text else MAX_CHARACTERS
    if task.head.writes_text:
        whole_report = session.file_of(reported).load()
        count = max(MIN_ROWS, int(affordable * reported.count / sum(map(len, whole_report.texts))))
        if count < reported.count:
            reported = sources.keep(session, reported.name, whole_report.shuffled(count), REPORTING)
    most = min(
        task.reader.trial_rows, settings.max_rows or task.reader.trial_rows, max(MIN_ROWS, int(affordable / characters))
    )
    choose, fit = stratified(pool, [min(most, len(pool.texts) // 2)])
    fitted = sources.keep(session, name, fit, FITTING)
    chosen = sources.keep(session, name, choose, CHOOSING)

    counts = f"Fitted on {fitted.count:,} rows, chosen on {chosen.count:,} others and reported on {reported.count:,}."
    if not (chosen.labelled or task.scorer.labels_itself):
        counts += " With no labels to choose by, every changed answer counts against the budget."
    notes.append(Finding.info("search", counts))
    trial = job.model_copy(update={"data": chosen, "calibration": fitted, "notes": ()})
    return trial, trial.model_copy(update={"data": reported, "notes": tuple(notes)})


def keep_again(session: Session, settings: "Settings", present: Job, stored: Job) -> None:
    """Divide the present data into sets of the sizes that a stored run's search had, which gives its rows back."""
    if present.data.queries:
        _split_queries(session, present)
        return
    name, pool, reported, _ = _pool(session, settings, present)
    for part in stratified(pool, [len(pool.texts) - stored.calibration.count]):
        sources.keep(session, name, part)
    if stored.data.part == REPORTING and stored.data.count < reported.count:
        sources.keep(session, name, session.file_of(reported).load().shuffled(stored.data.count))


def _pool(session: Session, settings: "Settings", job: Job) -> Pool:
    task = TASKS[job.task]
    notes = list(job.notes)
    options = settings.read_options(job.model, task)
    only = settings.calibration if settings.data is None else settings.alone(task)
    if only is not None and job.calibration.part != TRAINING:
        limit = 100_000 if task.reader.trial_rows > 1000 else options.max_rows + task.reader.most_rows
        whole = sources.examples(session, settings.replayed(only), options.model_copy(update={"max_rows": limit}))
        pool = distinct(whole.examples)
        report, pool = stratified(pool, [min(options.max_rows, len(pool.texts) * 3 // 10)])
        name = data.name_of(only)
        return Pool(name, pool, sources.keep(session, name, report, REPORTING), notes)

    name = job.calibration.name
    given = settings.replayed(settings.calibration)
    fitting = settings.read_options(job.model, task, "calibration")
    if job.calibration.part == TRAINING:
        given = only
        training = sources.examples(session, only, options).training_split
        assert training
        fitting = settings.training_options(fitting, training)
        notes.append(Finding.info("search", f"The search fitted and chose on the split {training}."))
    try:
        pool = sources.examples(session, given, fitting.model_copy(update={"labelled": True})).examples
    except WorkbenchError as error:  # the file itself was read for the job, so its labels are at fault
        pool = sources.examples(session, given, fitting).examples
        notes.append(Finding.warning("data", f"Labels were ignored. {error}"))
    apart = without(pool, session.file_of(job.data).load())
    shared = len(pool.texts) - len(apart.texts)
    if shared:
        message = f"{shared:,} of the {len(pool.texts):,} calibration rows are also reported on, so they were removed."
        notes.append(Finding.info(IN_BOTH, message))
    pool = distinct(apart)
    if task.reader.needs_pair and not pool.pairs:
        raise WorkbenchError(f"A search scores its trials on {name}, so that needs the same columns as the data.")
    return Pool(name, pool, job.data, notes)


def _split_queries(session: Session, job: Job) -> tuple[Job, Job]:
    """Choose on half of the queries and report on the others. Fitting sees documents alone."""
    job = kept_apart(session, job, FITTED)
    job = job.model_copy(update={"calibration": job.calibration.model_copy(update={"part": FITTING})})
    whole = session.file_of(job.data).load()
    if len(whole.queries) < 2:
        raise WorkbenchError("A search chooses on some queries and reports on others, so it needs at least two.")
    queries = random.Random(0).sample(whole.queries, len(whole.queries))
    count = min(len(queries) // 2, MAX_TRIAL_PAIRS // max(1, len(queries[0].candidates)))
    most = len(whole.texts) if queries[0].candidates else MAX_TRIAL_DOCUMENTS
    chosen = sources.keep(session, job.data.name, collection.sampled(whole, queries[:count], most), CHOOSING)
    reported = sources.keep(session, job.data.name, whole.model_copy(update={"queries": queries[count:]}), REPORTING)
    counts = f"Chosen on {chosen.queries:,} queries and reported on {reported.queries:,} others. None was fitted on."
    notes = [Finding.info("search", counts)]
    if not whole.labelled:
        message = "With no judgements, the budget is in points of top-10 overlap, and INT8 alone costs several."
        notes.append(Finding.info("search", message, "A budget of 10 to 20 is usual."))
    trial = job.model_copy(update={"data": chosen, "notes": ()})
    return trial, job.model_copy(update={"data": reported, "notes": (*job.notes, *notes)})
