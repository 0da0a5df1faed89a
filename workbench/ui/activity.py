"""Long work, on a background thread, with a progress bar and Cancel."""

import threading
from collections.abc import Callable
from html import escape
from pathlib import Path

import ipywidgets as w

from workbench.bench import Bench
from workbench.core import Cancelled, Finding, WorkbenchError
from workbench.core.card import finding_html
from workbench.ui.widgets import button, styled

_LATEST: dict[Path, "Activity"] = {}
"""For each workspace, the panels that last started work in it."""


class Activity(w.VBox):
    """Runs one piece of work at a time. `cancel.disabled` is true exactly when there is none."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.bar = w.FloatProgress(min=0, max=1, layout={"height": "10px", "visibility": "hidden"})
        self.status = styled(w.HTML(), "status")
        self.cancel = button("Cancel", "Stop the work in progress", bench.cancel, disabled=True)
        self._workspace = bench.store.folder
        self.on_end: list[Callable[[], object]] = []
        self.cancelled = threading.Event()
        """This is set by Cancel, for work that does not go through the workbench."""
        self.cancel.on_click(lambda _: self.cancelled.set())
        self.thread: threading.Thread | None = None
        super().__init__([self.bar, self.status])

    def follow_earlier_panels(self) -> None:
        """Show the job that earlier panels of this workspace have in progress, as when their cell was run again."""
        earlier = _LATEST.get(self._workspace)
        if not earlier or not earlier.busy or earlier is self:
            return
        shared = [("status", "value"), ("bar", "value"), ("cancel", "disabled")]
        links = [w.dlink((getattr(earlier, name), trait), (getattr(self, name), trait)) for name, trait in shared]
        links.append(w.dlink((earlier.bar.layout, "visibility"), (self.bar.layout, "visibility")))
        self.cancel.on_click(lambda _: earlier.cancel.click() if links else None)

        def end() -> None:
            earlier.on_end.remove(end)
            while links:
                links.pop().unlink()
            for action in self.on_end:
                action()

        earlier.on_end.append(end)

    def forget_complaint(self) -> None:
        """Clear the last message, since what it was about has changed."""
        if not self.busy:
            self.status.value = ""

    @property
    def busy(self) -> bool:
        return not self.cancel.disabled

    def button(self, label: str, tooltip: str, work: Callable[[], str | None]) -> w.Button:
        """Return a button that starts `work`."""
        return button(label, tooltip, lambda: self.start(work))

    def progress(self, stage: str, fraction: float | None) -> None:
        self.status.value = escape(stage)
        self.bar.value = fraction or 0

    def start(self, work: Callable[[], str | None]) -> None:
        """Start `work` on a thread, unless other work is running. It returns the line to leave on screen."""
        if self.busy:
            return
        self.cancel.disabled = False
        self.bar.layout.visibility = "visible"
        self.cancelled.clear()
        _LATEST[self._workspace] = self
        self.progress("Starting", None)
        self.thread = threading.Thread(target=self._guard, args=(work,), daemon=True)
        self.thread.start()

    def complain(self, message: str, code: str = "input") -> None:
        self.status.value = finding_html(Finding.error(code, message))

    def _guard(self, work: Callable[[], str | None]) -> None:
        try:
            self.status.value = escape(work() or "")
        except Cancelled:
            self.status.value = "Cancelled. Finished stages are kept."
        except WorkbenchError as error:
            self.complain(str(error))
        except Exception as error:
            self.complain(f"{type(error).__name__}: {error}", "unexpected")
        finally:
            self.cancel.disabled = True
            self.bar.layout.visibility = "hidden"
            for action in list(self.on_end):
                action()
