"""The job in progress, on a thread of its own, and those that wait for it."""

import threading
from collections.abc import Callable
from html import escape

import traitlets as t

from workbench.bench import Bench
from workbench.core import Cancelled, Finding, WorkbenchError
from workbench.core.card import finding_html
from workbench.ui.wording import without_python

Job = Callable[[], str | None]
"""It returns the line to leave on screen, or None to leave the line as it was."""


def complaint(message: str, code: str = "input") -> str:
    return finding_html(Finding.error(code, without_python(message)))


class Work(t.HasTraits):
    busy = t.Bool()
    status = t.Unicode()
    """As HTML, the step in progress or how the last job ended."""
    fraction = t.Float()
    ahead = t.Unicode()
    """The step that is being worked on in the background, if any."""

    def __init__(self, on_idle: Job) -> None:
        super().__init__()
        self._on_idle = on_idle
        self.cancelled = threading.Event()
        """This is set by Cancel, for work that does not go through the workbench."""
        self.thread: threading.Thread | None = None
        self._bench: Bench | None = None
        self._waiting: list[tuple[Job, Bench]] = []
        self._lock = threading.RLock()

    def start(self, job: Job, bench: Bench) -> None:
        """Do the job now, or as soon as the one in progress has ended."""
        with self._lock:
            if (job, bench) not in self._waiting:
                self._waiting.append((job, bench))
            if self.busy:
                return
            self.status = ""
            self.busy = True
            self.thread = threading.Thread(target=self._do_all, daemon=True)
            self.thread.start()

    def cancel(self) -> None:
        self.cancelled.set()
        if self._bench:
            self._bench.cancel()

    def progress(self, stage: str, fraction: float | None) -> None:
        self.status = escape(stage)
        self.fraction = fraction or 0

    def _do_all(self) -> None:
        ending = ""
        while True:
            with self._lock:
                if not self._waiting:
                    self.status = ending
                    self.busy = False
                    break
                job, self._bench = self._waiting.pop(0)
            self.cancelled.clear()
            self.progress("Starting", None)
            ending = _ending_of(job) or ending
        failure = _ending_of(self._on_idle)
        if failure:
            self.status = failure


def _ending_of(job: Job) -> str:
    try:
        return escape(job() or "")
    except Cancelled:
        return "Cancelled. Finished stages are kept."
    except WorkbenchError as error:
        return complaint(str(error))
    except Exception as error:
        return complaint(f"{type(error).__name__}: {error}", "unexpected")
