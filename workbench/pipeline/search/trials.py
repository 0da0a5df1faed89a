"""Makes a search's trials. Each is an ordinary stored run, scored on the choosing rows."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from workbench.core import Cancelled, Job, Recipe
from workbench.pipeline import run_recipe
from workbench.pipeline.search.goal import Goal
from workbench.pipeline.search.judge import Judge
from workbench.workspace import Run, Session

PLANNED = 0.9
"""The share of the time that trials are planned to fill."""


@dataclass
class Trials:
    session: Session
    job: Job
    goal: Goal
    judge: Judge
    deadline: float
    on_run: Callable[[Run], Any]
    runs: list[Any] = field(default_factory=list)
    failures: list[Run] = field(default_factory=list)

    def attempt(self, recipe: Recipe) -> Any:
        """Return the recipe's run, or None if it failed."""
        number = len(self.runs) + len(self.failures) + 1
        run = run_recipe(self.session.within(f"Trial {number}, {recipe.label}"), self.job, recipe)
        made = self.runs if run.ok else self.failures
        if all(run.id != earlier.id for earlier in made):
            made.append(run)
            self.on_run(run)
        return run if run.ok else None

    def passes(self, run: Run | None, share: float = 1) -> bool:
        """Return whether a trial is surely within this share of the budget."""
        return run is not None and self.judge.bounds(self.runs)[run.id] <= share * self.goal.max_drop

    def seconds_left(self) -> float:
        """Return the time left for trials. It goes by their stored times, so that a resumed search plans alike."""
        planned = PLANNED * self.goal.seconds - sum(run.seconds for run in (*self.runs, *self.failures))
        return min(planned, self.deadline - time.monotonic())

    def until_stopped(self, work: Callable[[], None]) -> str:
        """Do the work until the deadline, or until the user cancels it. Return what cut it short, if anything did."""
        expired = threading.Event()

        def stop() -> None:
            expired.set()
            self.session.cancel.set()

        timer = threading.Timer(self.deadline - time.monotonic(), stop)
        timer.start()
        try:
            work()
            reason = ""
        except Cancelled:
            if not (expired.is_set() or any(map(self.passes, self.runs))):
                raise
            reason = "The time ran out" if expired.is_set() else "The search was cancelled"
        finally:
            timer.cancel()
            timer.join()
        if reason or expired.is_set():
            self.session.cancel.clear()
        return reason
