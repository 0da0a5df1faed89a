"""A trace on the screen: its verdict, its graph and layers, and the button that mends the file."""

from collections.abc import Callable
from functools import partial
from html import escape
from typing import Any

import ipywidgets as w

from workbench.bench import Bench
from workbench.core.card import as_html
from workbench.tracing import Trace
from workbench.ui.activity import Activity
from workbench.ui.trace_explorer import TraceExplorer
from workbench.ui.widgets import button, hint, show, styled, stylesheet
from workbench.workspace import Run

ABOUT_MENDING = "Mend writes a repaired copy that loses at most these points of quality. Your file is not changed."


class TraceView(w.VBox):
    """It shows the activity's progress and Cancel itself. `on_run` is given each run that Mend makes."""

    def __init__(self, activity: Activity, on_run: Callable[[Run], object]) -> None:
        self._activity = activity
        self._on_run = on_run
        self.trace: Trace | None = None
        """The trace of all the examples. It stays the same while one of its rows is shown."""
        self.headline = styled(hint(), "beside")
        self.verdict = styled(w.HTML(), "verdict")
        self.all_rows = button("All examples", "Go back from this one row to the whole trace", self._show_all_rows)
        self.top = w.HBox([self.headline, self.all_rows])
        self.explorer = TraceExplorer()
        self.explorer.on_msg(self._receive)
        self.max_drop = w.BoundedFloatText(1.0, min=0, max=100, step=0.25, description="May lose")
        self.max_drop.tooltip = "The points of quality that the mended file may lose against the original"
        self.mend = activity.button("Mend", "Repair the file, and check and measure it as a new run", self._mend)
        self.about = styled(hint(), "beside")
        bottom = [self.max_drop, self.mend, self.about, styled(w.VBox([activity]), "beside"), activity.cancel]
        super().__init__([self.top, self.verdict, self.explorer, styled(w.HBox(bottom), "trace-actions")])
        styled(self, "trace")
        activity.cancel.observe(lambda _: self._enable_buttons(), "disabled")
        self._enable_buttons()

    def show(self, trace: Trace) -> None:
        self.trace = trace
        self._draw(trace, row=None)
        self._enable_buttons()

    def _draw(self, trace: Trace, row: int | None) -> None:
        models = f"<b>{escape(trace.subject)}</b> against the original, <b>{escape(trace.original)}</b>"
        examples = escape(trace.examples.removesuffix("."))
        self.headline.value = f"This traces {models}, on {examples}."
        self.verdict.value = escape(trace.verdict)
        show(self.all_rows, row is not None)
        self.explorer.show(trace, row)

    def _enable_buttons(self) -> None:
        busy = self._activity.busy
        self.explorer.busy = self.all_rows.disabled = busy
        can_mend = bool(self.trace and self.trace.layers)
        self.mend.disabled = busy or not can_mend
        self.about.value = ABOUT_MENDING if can_mend else "No layers could be compared, so there are none to mend."

    def _show_all_rows(self) -> None:
        if self.trace:
            self._draw(self.trace, row=None)

    def _receive(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        if self.trace and message.get("row") in range(len(self.trace.changes)):
            self._activity.start(partial(self._trace_row, self.trace, message["row"]))

    def _trace_row(self, trace: Trace, row: int) -> None:
        of_row = trace.row(trace.changes[row], progress=self._activity.progress)
        if self.trace is trace:
            self._draw(of_row, row)

    def _mend(self) -> str:
        assert self.trace
        run = self.trace.mend(max_drop=self.max_drop.value, progress=self._activity.progress)
        self._on_run(run)
        return f"Done: {run.name}." if run.ok else "Mending failed. The run says why."


def standalone(trace: Trace, bench: Bench) -> w.Widget:
    """Return the view for a notebook cell of its own. With no Results tab to lead to, it shows a mended run below."""
    mended = styled(w.HTML(), "mended")

    def show_run(run: Run) -> None:
        mended.value = as_html(run)

    view = TraceView(Activity(bench), show_run)
    view.show(trace)
    return styled(w.VBox([stylesheet(), view, mended]), "alone").add_class("wb")
