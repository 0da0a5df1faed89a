"""Which recipes a search tries, in what order, and which one wins. Every trial is an ordinary stored run."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from workbench.checkpoints import saved_config
from workbench.core import Cancelled, Finding, Job, Recipe, StageFailed, Trial, WorkbenchError
from workbench.engine import Output, stage
from workbench.generation import cache
from workbench.measure import timing
from workbench.pipeline import new_run, run_recipe
from workbench.pipeline.defaults import with_defaults
from workbench.pipeline.layers import Workload, analyse_layers
from workbench.pipeline.loading import load
from workbench.pipeline.measuring import original_answers
from workbench.pipeline.search import bits, judge, rows, widths
from workbench.pipeline.settings import Settings
from workbench.pipeline.transforms.narrowing import hidden_width, obstacle
from workbench.scoring import retrieval
from workbench.targets import TARGETS, Target
from workbench.tasks import TASKS
from workbench.workspace import Run, Session

DEFAULT_SECONDS = 720.0
FIRST_SPARSITY = 0.6
FIRST_FOR_PICTURES = 0.08
"""An image model knows far more classes than its calibration pictures show, and pruning takes the others away."""
PRUNING_TRIALS = 5
RACE_SECONDS = 5.0
TIE = 1.03
"""Latencies within this ratio count as equal."""
FIT_TOKENS = (48_000, 24_000, 12_000, 6_000, 3_000)
WEIGHT_TOKENS_PER_SECOND = 1.6e9
"""Block weights times calibration tokens, for each second of the budget. Ranking then takes about a sixth of it on
two cores. It is not measured, so that a resumed search makes the same choice."""


@dataclass(frozen=True)
class Goal:
    max_drop: float
    objective: str
    seconds: float
    base: Recipe
    """What the user has chosen for a language model's every trial."""

    def __post_init__(self) -> None:
        if not isinstance(self.max_drop, int | float) or not math.isfinite(self.max_drop):
            message = f"max_drop={self.max_drop!r} cannot work. Give the points that may be lost, such as 1."
            raise WorkbenchError(message)
        if self.objective not in ("latency", "size"):
            raise WorkbenchError(f'objective={self.objective!r} cannot work. Give "latency" or "size".')
        if not isinstance(self.seconds, int | float) or not 0 < self.seconds <= 10**6:
            raise WorkbenchError(f"time_budget={self.seconds!r} cannot work. Give seconds, from above 0 to a million.")


class Search:
    def __init__(self, session: Session, settings: Settings, goal: Goal, on_run: Callable[[Run], Any] | None) -> None:
        self.session = session
        self.goal = goal
        self.on_run = on_run
        self.deadline = time.monotonic() + 0.95 * goal.seconds  # the rest is for reporting on the winner
        self.job, self.report = rows.split(session, settings, goal.max_drop, goal.seconds)
        usual = with_defaults(goal.base, self.job.model, TASKS[self.job.task])
        self.goal = replace(goal, base=usual)
        self.writes_text = TASKS[self.job.task].head.writes_text
        if self.writes_text:  # the report on its winner takes longer
            self.deadline -= 0.05 * goal.seconds
        self.trials: list[Any] = []
        self.failures: list[Run] = []
        self.settled: dict[str, float] = {}
        """The drops as they stood when pruning ended. Later trials must not undo a choice that there is no
        time to redo."""
        self.convolutional = False
        self.config = saved_config(self.job.model.folder)
        narrows = self.job.model.kind == "checkpoint" and not obstacle(self.config, TASKS[self.job.task])
        self.whole_width = hidden_width(self.config) if narrows and hidden_width(self.config) >= widths.MIN_WIDTH else 0

    def run(self) -> Run:
        finished = self._run_until_deadline(self._explore)
        drops = self.drops()
        trials = tuple(Trial(run_id=x.id, label=x.recipe.label, estimated_drop=drops[x.id]) for x in self.trials)
        passing = [run for run in self.trials if self.passes(run)]
        notes = []
        if self.job.model.is_graph:
            message = "An ONNX file cannot be pruned, so this search covers quantization alone."
            notes.append(Finding.info("search", message, "Give its PyTorch model to try pruning too."))
        elif self.convolutional:
            message = "Convolutions have no heads or neurons to prune, so this search covers quantization alone."
            notes.append(Finding.info("search", message))
        if not finished:
            fix = "Search again: finished trials and stages are kept."
            notes.append(Finding.info("search", "The time ran out before every trial was made.", fix))
        for failed in self.failures:
            cause = next(finding.message for finding in failed.findings if finding.severity == "error")
            notes.append(Finding.warning("search", f"The trial {failed.recipe.label} failed. {cause}"))
        if not passing:
            if self.failures and not self.trials:
                return self.failures[0]
            notes.append(self._why_no_winner(trials))
            run = new_run(self._report_job(*notes), Recipe(), trials)
            return self.session.store.add(run.replace(stage="Searching"), [])
        winner = self._winner(passing)
        message = (
            f"The best of {len(trials)} trials for {self.goal.objective} within {judge.points(self.goal.max_drop)}. "
            f"On the rows that chose it, its estimated drop is {drops[winner.id]:g}."
        )
        job = self._report_job(Finding.info("search", message), *notes)
        return self._held_to_budget(run_recipe(self.session, job, winner.recipe, trials))

    def _why_no_winner(self, trials: tuple[Trial, ...]) -> Finding:
        if not trials:
            message = "No trial finished in time, so it is not known whether any recipe meets the budget."
            return Finding.error("over-budget", message, "Allow more time.")
        closest = min(trials, key=lambda trial: trial.estimated_drop)
        message = f"No trial met the budget of {judge.points(self.goal.max_drop)}. "
        message += f"The closest, {closest.label}, loses an estimated {closest.estimated_drop:g}."
        return Finding.error("over-budget", message, "Allow a larger drop, or more time.")

    def _held_to_budget(self, result: Run) -> Run:
        """Return the result with a warning if it surely loses more than the budget. A loss within it is expected."""
        if not result.ok or result.quality is None:
            return result
        quality = result.quality
        notes = [x.model_copy(update={"severity": "info"}) if x.code == "quality-drop" else x for x in result.findings]
        result = result.replace(findings=tuple(note for note in notes if note.code != "budget-missed"))
        if quality.interval[0] > self.goal.max_drop:
            message = f"On the rows that it is reported on, this result loses {quality.loss}, "
            message += f"which is more than the budget of {self.goal.max_drop:g}."
            fix = "Give calibration rows that are more like the data, or a smaller budget."
            result = result.with_findings(Finding.warning("budget-missed", message, fix))
        return self.session.store.update(result)

    def drops(self) -> dict[str, float]:
        answers = retrieval.TOP if self.job.data.queries else TASKS[self.job.task].scorer.answers_per_row
        estimates = zip(self.trials, judge.estimates([run.quality for run in self.trials], answers), strict=True)
        margin = judge.QUERY_MARGIN if self.job.data.queries and self.job.data.labelled else 1
        return {run.id: judge.rounded(drop * margin, run.quality) for run, drop in estimates} | self.settled

    def seconds_left(self) -> float:
        """Return the time left for trials. It goes by their stored times, so that a resumed search plans alike."""
        planned = 0.92 * self.goal.seconds - sum(run.seconds for run in (*self.trials, *self.failures))
        return min(planned, self.deadline - time.monotonic())

    def passes(self, run: Run | None, share: float = 1) -> bool:
        return run is not None and self.drops()[run.id] <= share * self.goal.max_drop

    def attempt(self, recipe: Recipe) -> Run | None:
        outer = self.session.listener
        number = len(self.trials) + len(self.failures) + 1
        self.session.listener = lambda title, share: outer(f"Trial {number}, {recipe.label}. {title}", share)
        try:
            run = run_recipe(self.session, self.job, recipe)
        finally:
            self.session.listener = outer
        (self.trials if run.ok else self.failures).append(run)
        if self.on_run:
            self.on_run(run)
        return run if run.ok else None

    def _explore(self) -> None:
        try:
            model = load(self.session, self.report, self.goal.base.resolved())
        except StageFailed:
            self.attempt(Recipe())  # fails in the same way, as a run with findings
            return
        length = model.timed_length
        self.convolutional = model.original.convolutional
        self.job, self.report = (job.model_copy(update={"length": length}) for job in (self.job, self.report))
        with suppress(StageFailed):  # done now, so that little is left to do when the time has run out
            original_answers(self.session, model)
        if self.writes_text and not self.job.model.is_graph:
            return bits.fewest_bits(self, tuple(name for name in model.original.modules if name and "." not in name))
        base = self._quantization()
        if base is None:
            return
        best = base if self.job.model.is_graph or self.convolutional else self._pruning(base) or base
        self.settled = self.drops()
        if self.whole_width and self.seconds_left() > 0.3 * self.goal.seconds:
            best = widths.narrowest(self, best) or best
        if best.quantize == "int8-dynamic" and self.goal.objective == "latency":
            self.attempt(best.replace(quantize="int8-static", embeddings=best.embeddings))

    def _quantization(self) -> Recipe | None:
        """Return the most aggressive quantization that leaves half the budget for pruning, or else any that passes."""
        int8 = Recipe(quantize="int8-static" if self.convolutional else "int8-dynamic")
        task = TASKS[self.job.task]
        no_table = task.head.is_tied(self.config) or task.reader.folder == "pictures" or self.convolutional
        candidates = [int8] if no_table else [int8.replace(embeddings="int4"), int8]
        if self.convolutional:
            candidates.append(int8.replace(calibration_method="percentile"))
        elif self.goal.objective == "size":
            candidates.insert(0, Recipe(quantize="int4-weights"))
        for recipe in candidates:
            run = self.attempt(recipe)
            if self.passes(run, 0.5) or (recipe == int8 and self.passes(run)):
                return recipe
            if not self.trials and self.failures[-1].stage != "Quantizing":
                return None  # the model itself fails, whatever the recipe
        try:
            worst = [layer.name for layer in analyse_layers(self.session, self.job, int8.resolved())]
        except StageFailed:
            worst = []
        candidates = [int8.replace(keep_float=worst[:count]) for count in (1, 3, 9) if count < len(worst)]
        if self.goal.objective == "latency" and not self.convolutional:
            candidates.append(Recipe(quantize="int4-weights", embeddings="int8"))
        for recipe in [*candidates, Recipe(quantize="fp16")]:
            if self.passes(self.attempt(recipe)):
                break
        # Each trial sharpens the estimates, so an earlier and faster one may pass by now.
        return next((run.recipe for share in (0.5, 1) for run in self.trials if self.passes(run, share)), None)

    def _pruning(self, base: Recipe) -> Recipe | None:
        """Return the recipe with the highest sparsity that passes, or None if none does."""
        tokens = affordable_tokens(self.goal.seconds, self.block_weights())
        earlier = [run.recipe for run in self.session.store.runs() if run.job == self.job and run.recipe.neurons]
        tokens = earlier[-1].calibration_tokens if earlier else tokens  # resuming with another budget redoes nothing
        tried: dict[float, Run] = {}
        sparsity: float | None = (
            FIRST_FOR_PICTURES if TASKS[self.job.task].reader.folder == "pictures" else FIRST_SPARSITY
        )
        while sparsity and len(tried) < PRUNING_TRIALS:
            run = self.attempt(base.replace(prune="structured", sparsity=sparsity, calibration_tokens=tokens))
            if run is None:
                break
            tried[sparsity] = run
            drops = self.drops()
            worth_training = 0.3 < self.seconds_left() / self.goal.seconds < 0.55 and self.whole_width
            if worth_training and any(map(self.passes, tried.values())):
                break  # the rest of the time buys more in narrowing and training
            sparsity = judge.next_sparsity({key: drops[run.id] for key, run in tried.items()}, self.goal.max_drop)
        return next((tried[key].recipe for key in sorted(tried, reverse=True) if self.passes(tried[key])), None)

    def block_weights(self) -> int:
        parts = self.trials[0].size.original_parts
        return (parts.get("attention", 0) + parts.get("feed-forward", 0)) // 4

    def _winner(self, passing: list[Any]) -> Run:
        if self.goal.objective == "size" or cache.is_wanted(
            self.goal.base
        ):  # writing is as fast as the weights can be read
            return min(passing, key=lambda run: run.size_bytes)
        # Timings taken minutes apart cannot tell 3%, so the likely winners race each other.
        finalists = sorted(passing, key=lambda run: -run.latency.speedup)[:4]
        entrants = [(TARGETS[run.recipe.target], str(run.folder)) for run in finalists]
        try:
            workload = Workload.of(self.session, load(self.session, self.job, Recipe().resolved()))
            race = race_runs(self.session, entrants, workload, RACE_SECONDS)
        except StageFailed:
            return finalists[0]
        return smallest_of_the_fastest(finalists, race.slowdowns, self.drops())

    def _run_until_deadline(self, work: Callable[[], None]) -> bool:
        expired = threading.Event()

        def stop() -> None:
            expired.set()
            self.session.cancel.set()

        timer = threading.Timer(self.deadline - time.monotonic(), stop)
        timer.start()
        try:
            work()
        except Cancelled:
            if not expired.is_set():
                raise
            return False
        finally:
            timer.cancel()
            timer.join()
            if expired.is_set():
                self.session.cancel.clear()
        return True

    def _report_job(self, *notes: Finding) -> Job:
        return self.report.model_copy(update={"notes": (*notes, *self.report.notes)})


def affordable_tokens(seconds: float, weights: float) -> int:
    """Return how much calibration data a search of this length can fit pruning on, for blocks of so many weights."""
    affordable = seconds * WEIGHT_TOKENS_PER_SECOND / max(1, weights)
    return next((count for count in FIT_TOKENS if count <= affordable), FIT_TOKENS[-1])


class Race(Output):
    slowdowns: list[float]
    """Each entrant's time, as a multiple of the first one's."""


@stage("Racing", timed=True)
def race_runs(out: Path, entrants: list[tuple[Target, str]], workload: Workload, seconds: float) -> Race:
    """Time stored runs against each other. An entrant is a target and a run's folder."""
    calls = [partial(target.load(Path(folder), workload.threads), workload.batch()) for target, folder in entrants]
    times = timing.race(calls, seconds)
    return Race(slowdowns=[timing.speedup(times[0], each) for each in times])


def smallest_of_the_fastest(runs: list[Any], latencies: list[float], drops: dict[str, float]) -> Run:
    """Return the smallest of the runs that tie for fastest. Within 1% of that size, the lowest drop wins."""
    fast = [run for run, latency in zip(runs, latencies, strict=True) if latency <= TIE * min(latencies)]
    small = [run for run in fast if run.size_bytes <= 1.01 * min(run.size_bytes for run in fast)]
    return min(small, key=lambda run: drops[run.id])
