"""Runs a search, picks its winner, and scores that on rows that the trials never saw."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from workbench.core import Finding, Job, Recipe, StageFailed, Trial
from workbench.engine import Output, stage
from workbench.generation import cache
from workbench.measure import timing
from workbench.pipeline import new_run, run_recipe
from workbench.pipeline.defaults import with_defaults
from workbench.pipeline.layers import Workload
from workbench.pipeline.loading import load
from workbench.pipeline.measuring import original_answers
from workbench.pipeline.search import rows, schedule
from workbench.pipeline.search.candidates import Levers
from workbench.pipeline.search.goal import Goal
from workbench.pipeline.search.judge import CONFIDENCE, Judge, front
from workbench.pipeline.search.trials import Trials
from workbench.pipeline.settings import Settings
from workbench.targets import TARGETS, Target
from workbench.tasks import TASKS
from workbench.workspace import Run, Session

RACE_SECONDS = 5.0
FINALISTS = 4
TIE = 1.03
"""Latencies within this ratio count as equal."""
FEWEST_ANSWERS = 10
"""A cascade is tried only if the budget is worth so many choosing rows. With fewer, no share could be shown to pass."""


def search(session: Session, settings: Settings, goal: Goal, on_run: Callable[[Run], Any]) -> Run:
    start = time.monotonic()
    job, reported = rows.split(session, settings, goal.seconds)
    task = TASKS[job.task]
    goal = replace(goal, base=with_defaults(goal.base, job.model, task))
    share = 0.9 if task.head.writes_text else 0.95  # the rest of the time is for reporting on the winner
    trials = Trials(session, job, goal, Judge(goal.max_drop), start + share * goal.seconds, on_run)
    notes: list[Finding] = []

    def work() -> None:
        with suppress(StageFailed):  # done first, so that little is left to do when the time has run out
            original_answers(session, load(session, reported, goal.base.resolved()))
        _explore(trials, notes)

    cut_short = trials.until_stopped(work)
    if cut_short:
        fix = "Search again: finished trials and stages are kept."
        notes.append(Finding.info("search", f"{cut_short} before every trial was made.", fix))
    for failed in trials.failures:
        cause = next(finding.message for finding in failed.findings if finding.severity == "error")
        notes.append(Finding.warning("search", f"The trial {failed.recipe.label} failed. {cause}"))
    if trials.failures and not trials.runs:
        return trials.failures[0]
    return _report(trials, reported, notes)


def _explore(trials: Trials, notes: list[Finding]) -> None:
    goal = trials.goal
    try:
        model = load(trials.session, trials.job, goal.base.resolved())
    except StageFailed:
        trials.attempt(Recipe())  # fails in the same way, as a run with findings
        return
    job = trials.job = trials.job.model_copy(update={"length": model.timed_length})
    if model.task.head.writes_text and not job.model.is_graph:
        schedule.explore_bits(trials, tuple(name for name in model.original.modules if name and "." not in name))
        return

    levers = Levers.of(model)
    if job.model.is_graph:
        message = "An ONNX file cannot be pruned, so this search covers quantization alone."
        notes.append(Finding.info("search", message, "Give its PyTorch model to try pruning too."))
    elif model.task.head.has_parts:
        notes.append(Finding.info("search", "For a model of several graphs, the search covers quantization alone."))
    elif levers.convolutional:
        message = "Convolutions have no heads or neurons to prune, so this search covers quantization alone."
        notes.append(Finding.info("search", message))
    has_rows = goal.max_drop / 100 * job.data.count >= FEWEST_ANSWERS
    with_cascade = levers.can_cascade and has_rows and goal.objective == "latency"
    if with_cascade:
        trials.judge = Judge(goal.max_drop, sequences=1 + schedule.CASCADES)
    schedule.explore(trials, levers, with_cascade)


def _report(trials: Trials, reported: Job, notes: list[Finding]) -> Run:
    goal = trials.goal
    listed = _listed(trials)
    winner, verdict = _choose(trials, listed)
    job = reported.model_copy(update={"length": trials.job.length, "notes": (*verdict, *notes, *reported.notes)})
    if winner is None:
        return trials.session.store.add(new_run(job, Recipe(), listed).replace(stage="Searching"), [])
    result = run_recipe(trials.session, job, winner.recipe, listed)
    if not result.ok or result.quality is None:
        return result

    # A loss within the budget is expected, and one that is surely beyond it gets a warning of its own.
    kept = [x.model_copy(update={"severity": "info"}) if x.code == "quality-drop" else x for x in result.findings]
    result = result.replace(findings=tuple(note for note in kept if note.code != "budget-missed"))
    assert result.quality
    if result.quality.interval[0] > goal.max_drop:
        message = f"On the rows that it is reported on, this result loses {result.quality.loss}, "
        message += f"which is more than the budget of {goal.max_drop:g}."
        fix = "Give calibration rows that are more like the data, or a smaller budget."
        result = result.with_findings(Finding.warning("budget-missed", message, fix))
    return trials.session.store.update(result)


def _listed(trials: Trials) -> tuple[Trial, ...]:
    bounds = trials.judge.bounds(trials.runs)
    costs = [(run.size_bytes, -(run.generation or run.latency).speedup, bounds[run.id]) for run in trials.runs]
    return tuple(
        Trial(run_id=run.id, label=run.recipe.label, estimated_drop=round(bounds[run.id], 4), on_front=is_unbeaten)
        for run, is_unbeaten in zip(trials.runs, front(costs), strict=True)
    )


def _choose(trials: Trials, listed: tuple[Trial, ...]) -> tuple[Run | None, list[Finding]]:
    """Return the winner if there is one, and the findings that say how it was chosen."""
    goal = trials.goal
    if not listed:
        message = "No trial finished in time, so it is not known whether any recipe meets the budget."
        return None, [Finding.error("over-budget", message, "Allow more time.")]
    passing = [run for run in trials.runs if trials.passes(run)]
    if passing:
        winner = _best(trials, passing)
        bound = trials.judge.bounds(trials.runs)[winner.id]
        message = (
            f"The best of {len(listed)} trials for {goal.objective} within {goal.budget}. "
            f"On the rows that chose it, its drop is {winner.quality.drop:z.2g}, "
            f"and at most {bound:z.2g} with {CONFIDENCE:.0%} confidence."
        )
        return winner, [Finding.info("search", message)]

    undecided = [run for run in trials.runs if run.quality.drop < goal.max_drop]
    if undecided:
        safest = min(undecided, key=lambda run: run.quality.divergence)
        count = safest.quality.rows
        unit = "queries" if trials.job.data.queries else "rows"
        needed = max(count + 1, trials.judge.rows_needed(safest.quality) or 0)
        message = (
            f"{count:,} choosing {unit} cannot show that any trial is within {goal.budget}. "
            f"That would take about {needed:,}. "
            "So this is the trial nearest to the original, of those that measured within the budget."
        )
        return safest, [Finding.warning("too-few-rows", message, f"Give more {unit}, or a wider budget.")]
    closest = min(trials.runs, key=lambda run: run.quality.drop)
    message = f"No trial met the budget of {goal.budget}. "
    message += f"The closest, {closest.recipe.label}, loses {closest.quality.loss}."
    return None, [Finding.error("over-budget", message, "Allow a larger drop, or more time.")]


def _best(trials: Trials, passing: list[Any]) -> Any:
    if trials.goal.objective == "size" or cache.is_wanted(trials.goal.base):  # it writes as fast as it reads weights
        return min(passing, key=lambda run: run.size_bytes)
    by_speed = sorted(passing, key=lambda run: -run.latency.speedup)
    if by_speed[0].cascade:  # a race is run on one batch, which does not show a cascade's speed
        return smallest_of_the_fastest(by_speed, [1 / run.latency.speedup for run in by_speed])

    # Timings taken minutes apart cannot tell 3%, so the likely winners race each other.
    finalists = [run for run in by_speed if not run.cascade][:FINALISTS]
    entrants = [(TARGETS[run.recipe.target], str(run.folder)) for run in finalists]
    session = trials.session
    try:
        workload = Workload.of(session, load(session, trials.job, Recipe().resolved()))
        race = race_runs(session, entrants, workload, RACE_SECONDS)
    except StageFailed:
        return finalists[0]
    return smallest_of_the_fastest(finalists, race.slowdowns)


class Race(Output):
    slowdowns: list[float]
    """Each entrant's time, as a multiple of the first one's."""


@stage("Racing", timed=True)
def race_runs(out: Path, entrants: list[tuple[Target, str]], workload: Workload, seconds: float) -> Race:
    """Time stored runs against each other. An entrant is a target and a run's folder."""
    loaded = [target.load_answerer(workload.task, Path(path), workload.threads, True) for target, path in entrants]
    calls = [partial(answer, workload.batch()) for answer in loaded]
    times = timing.race(calls, seconds)
    return Race(slowdowns=[timing.speedup(times[0], each) for each in times])


def smallest_of_the_fastest(runs: list[Any], latencies: list[float]) -> Any:
    """Return the smallest of the runs that tie for fastest. Within 1% of that size, the most faithful wins."""
    fast = [run for run, latency in zip(runs, latencies, strict=True) if latency <= TIE * min(latencies)]
    small = [run for run in fast if run.size_bytes <= 1.01 * min(run.size_bytes for run in fast)]
    return min(small, key=lambda run: run.quality.divergence)
