"""Works while the user reads, and stands aside whenever any workbench on the machine has a job to do."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from workbench.core import Cancelled, Listener, Recipe, StageFailed, WorkbenchError
from workbench.engine import machine, presence
from workbench.pipeline import ahead
from workbench.pipeline.settings import Settings
from workbench.workspace import Run, Store

POLL_SECONDS = 0.05
QUIET_SECONDS = 2.0
"""How long no job must have run before the work goes on. It keeps out of the gaps in a series of runs."""
DRAWING_SECONDS = 4.0
"""Where there are runs to show, the work waits this long, so that their plots and graph get the processor first."""


@dataclass
class Listeners:
    progress: Listener = lambda title, fraction: None
    """It is given the step in progress, and an empty title when there is none."""
    on_result: Callable[[Run], object] = id
    on_runs: Callable[[], object] = int
    """It is called when runs were added or changed, and when one that was in progress was given up."""


@dataclass
class Background:
    """One pass through the steps that suit these settings, on a thread of its own."""

    store: Store
    settings: Settings
    listeners: Listeners
    step: ahead.Step | None = None
    """The step that is being worked on."""
    _progress: tuple[str, float | None] = ("", None)
    _busy_at: float = -QUIET_SECONDS
    _stopped: threading.Event = field(default_factory=threading.Event)
    _cancel: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        self.settings = replace(self.settings)  # a copy, since the panels change theirs in place
        self.thread = threading.Thread(target=self._work, daemon=True)
        self.thread.start()

    def is_for(self, store: Store, settings: Settings) -> bool:
        same = (value is getattr(settings, name) for name, value in vars(self.settings).items())
        return store.folder == self.store.folder and all(same) and not self._stopped.is_set()

    def stop(self) -> None:
        self._stopped.set()
        self._cancel.set()

    def finish_step_for(self, recipe: Recipe, listener: Listener, cancel: threading.Event) -> None:
        """Wait for the step in progress if a run of this recipe would only have to begin it again."""
        self._busy_at = time.monotonic()
        step = self.step
        while step and self.step is step and step.is_part_of(recipe) and not cancel.is_set():
            listener(*self._progress)
            time.sleep(POLL_SECONDS)
            self._busy_at = time.monotonic()

    def _work(self) -> None:
        # A failure is not cached, so the user's own run meets it again and explains it.
        with suppress(StageFailed, WorkbenchError, OSError):
            if self.store.runs():
                self._stopped.wait(DRAWING_SECONDS)
            for step in ahead.plan(self.settings, self.store):
                while self._wait_for_quiet() and not self._attempt(step):
                    pass

    def _wait_for_quiet(self) -> bool:
        """Return True once no job has run for a while, or False if the work was stopped."""
        while not self._stopped.is_set():
            if presence.others_at_work(self.thread.ident):
                self._busy_at = time.monotonic()
            elif time.monotonic() - self._busy_at > QUIET_SECONDS:
                return True
            time.sleep(POLL_SECONDS)
        return False

    def _attempt(self, step: ahead.Step) -> bool:
        """Return whether the step was finished, and not given up for a job."""

        def report(stage: str, fraction: float | None) -> None:
            self._progress = (stage, fraction)
            self.listeners.progress(f"{step.title}. {stage}", fraction)

        self._cancel = threading.Event()
        if self._stopped.is_set():
            return False
        threading.Thread(target=self._cancel_for_any_job, args=(self._cancel,), daemon=True).start()
        self._progress = (step.title, None)
        self.step = step
        threads = self.settings.threads or machine.cpu_count()
        try:
            with self.store.session(threads, self._cancel, report, background=True) as session:
                session.metric = self.settings.metric
                session.on_result = self.listeners.on_result
                step.work(session)
            return True
        except Cancelled:
            return False
        finally:
            self.step = None
            self._cancel.set()
            self.listeners.progress("", None)
            if step.changes_runs:
                self.listeners.on_runs()

    def _cancel_for_any_job(self, cancel: threading.Event) -> None:
        while not cancel.wait(POLL_SECONDS):
            if presence.others_at_work(self.thread.ident):
                self._busy_at = time.monotonic()
                cancel.set()


current: Background | None = None
"""A process has one pair of workers, and so works ahead for one workbench at a time."""


def start(store: Store, settings: Settings, listeners: Listeners) -> None:
    """Work ahead for these settings, unless that has begun already."""
    global current
    if current and current.is_for(store, settings):
        current.listeners = listeners
        return
    stop()
    current = Background(store, settings, listeners)


def stop() -> None:
    if current:
        current.stop()
