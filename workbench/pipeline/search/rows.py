"""A search fits on one set of rows, chooses on a second, and reports on a third."""

import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench import data
from workbench.core import Examples, Finding, Job, WorkbenchError
from workbench.data import sources
from workbench.pipeline.settings import Settings
from workbench.tasks import TASKS, collection
from workbench.workspace import Session

MAX_CHARACTERS = 300_000
"""The most text that each trial is scored on, or long rows would leave no time for a second trial."""
MAX_TRIAL_DOCUMENTS, MAX_TRIAL_PAIRS = 2000, 1200
PREDICTED_PER_SECOND = 40
"""The characters that a language model is scored on, for each second of the budget. It predicts every token."""
MIN_ROWS = 12


def stratified(examples: Examples, counts: Sequence[int]) -> list[Examples]:
    """Return parts of these sizes and then the rest, each with the labels in like proportion. The seed is fixed."""
    by_label = defaultdict(list)
    for index in range(len(examples.texts)):
        by_label[examples.labels[index] if examples.labels and isinstance(examples.labels[0], int) else 0].append(index)
    rng = random.Random(0)
    place: dict[int, float] = {}
    for indices in by_label.values():
        rng.shuffle(indices)
        place |= {index: (rank + 0.5) / len(indices) for rank, index in enumerate(indices)}
    order, parts = sorted(place, key=place.__getitem__), []
    for count in counts:
        parts.append(examples.take(order[:count]))
        order = order[count:]
    return [*parts, examples.take(order)]


def distinct(examples: Examples, avoid: Examples | None = None) -> Examples:
    """Return each text once, leaving out those in `avoid`, so that no row is in two sets."""

    def keys(rows: Examples) -> list[Any]:
        if rows.checksums:
            return rows.checksums
        pairs = rows.pairs or [""] * len(rows.texts)
        return [(text.casefold(), pair.casefold()) for text, pair in zip(rows.texts, pairs, strict=True)]

    first = {key: index for index, key in reversed(list(enumerate(keys(examples))))}
    return examples.take(sorted(first[key] for key in first.keys() - set(keys(avoid) if avoid else ())))


def split(session: Session, settings: Settings, max_drop: float, seconds: float) -> tuple[Job, Job]:
    """Return the job that trials are judged on, and the job that the winner is reported on."""
    job = settings.job(session)
    if not (task := TASKS[job.task]).reads_data:
        message = "The model has only example inputs, so the search fits, chooses and reports on the same rows."
        note = Finding.warning("too-few-rows", message, "Check the result on other inputs.")
        return job, job.model_copy(update={"notes": (*job.notes, note)})
    if job.data.queries:
        return _split_queries(session, job, max_drop)
    options, notes = settings.read_options(job.model, task), list(job.notes)
    given = [each for each in (settings.data, settings.calibration) if each is not None]
    whole = {"max_rows": 100_000 if task.trial_rows > 1000 else options.max_rows + task.most_rows}
    if len({Path(each).expanduser().resolve() if data.is_path(each) else id(each) for each in given}) == 1:
        name, pool = (
            data.name_of(given[0]),
            sources.examples(session, settings.replayed(given[0]), options.model_copy(update=whole))[0],
        )
        pool = distinct(pool)
        report, pool = stratified(pool, [min(options.max_rows, len(pool.texts) * 3 // 10)])
        reported = session.store.keep(name, report, "reporting")
    else:
        name, reported, options = job.calibration.name, job.data, settings.read_options(job.model, task, "calibration")
        try:
            pool = sources.examples(
                session, settings.replayed(settings.calibration), options.model_copy(update={"labelled": True})
            )[0]
        except WorkbenchError as error:  # the file itself was read above, so its labels are at fault
            pool = sources.examples(session, settings.replayed(settings.calibration), options)[0]
            notes.append(Finding.warning("data", f"Labels were ignored. {error}"))
        pool = distinct(pool, avoid=Examples.load(session.store.path_of(job.data)))
        if task.needs_pair and not pool.pairs:
            raise WorkbenchError(f"A search scores its trials on {name}, so that needs the same columns as the data.")
    if len(pool.texts) < MIN_ROWS:
        raise WorkbenchError(
            f"{name} leaves {len(pool.texts)} distinct rows to fit and choose on, apart from those reported on. "
            f"A search needs at least {MIN_ROWS}, and does well with a few thousand."
        )
    characters = sum(map(len, (*pool.texts, *(pool.pairs or ())))) / len(pool.texts)
    affordable = seconds * PREDICTED_PER_SECOND if task.name == "text-generation" else MAX_CHARACTERS
    if task.name == "text-generation":
        whole_report = session.file_of(reported).load()
        count = max(MIN_ROWS, int(affordable * reported.count / sum(map(len, whole_report.texts))))
        if count < reported.count:
            reported = session.store.keep(reported.name, whole_report.shuffled(count), "reporting")
    most = min(task.trial_rows, settings.max_rows or task.trial_rows, max(MIN_ROWS, int(affordable / characters)))
    choose, fit = stratified(pool, [min(most, len(pool.texts) // 2)])
    fitted, chosen = session.store.keep(name, fit, "fitting"), session.store.keep(name, choose, "choosing")

    counts = f"Fitted on {fitted.count:,} rows, chosen on {chosen.count:,} others and reported on {reported.count:,}."
    if not (chosen.labelled or task.answers_per_row > 1):
        counts += " With no labels to choose by, every changed answer counts against the budget."
    notes.append(Finding.info("search", counts))
    # About two answers change for each one lost, and the standard error should be within half the budget.
    needed = round(800 / max(max_drop, 0.1) / task.answers_per_row)
    if chosen.count < min(needed, task.trial_rows) or needed > 2 * task.trial_rows:
        message = f"{chosen.count:,} rows cannot resolve a budget of {max_drop:g} points; that takes {needed:,}."
        fix = "Give more calibration rows or a wider budget, and heed the interval."
        notes.append(Finding.warning("too-few-rows", message, fix))
    trial = job.model_copy(update={"data": chosen, "calibration": fitted, "notes": ()})
    return trial, trial.model_copy(update={"data": reported, "notes": tuple(notes)})


def _split_queries(session: Session, job: Job, max_drop: float) -> tuple[Job, Job]:
    """Choose on half of the queries and report on the others. Fitting sees documents alone."""
    whole = session.file_of(job.data).load()
    if len(whole.queries) < 2:
        raise WorkbenchError("A search chooses on some queries and reports on others, so it needs at least two.")
    queries = random.Random(0).sample(whole.queries, len(whole.queries))
    count = min(len(queries) // 2, MAX_TRIAL_PAIRS // max(1, len(queries[0].candidates)))
    most = len(whole.texts) if queries[0].candidates else MAX_TRIAL_DOCUMENTS
    chosen = session.store.keep(job.data.name, collection.sampled(whole, queries[:count], most), "choosing")
    reported = session.store.keep(job.data.name, whole.model_copy(update={"queries": queries[count:]}), "reporting")
    counts = f"Chosen on {chosen.queries:,} queries and reported on {reported.queries:,} others. None was fitted on."
    notes = [Finding.info("search", counts)]
    if not whole.labelled:
        message = "With no judgements, the budget is in points of top-10 overlap, and INT8 alone costs several."
        notes.append(Finding.info("search", message, "A budget of 10 to 20 is usual."))
    elif chosen.queries < (needed := round(200 / max(max_drop, 0.1))):
        message = f"{chosen.queries:,} queries cannot resolve a budget of {max_drop:g} points; that takes {needed:,}."
        notes.append(Finding.warning("too-few-rows", message, "Give more queries or a wider budget."))
    trial = job.model_copy(update={"data": chosen, "notes": ()})
    return trial, job.model_copy(update={"data": reported, "notes": (*job.notes, *notes)})
