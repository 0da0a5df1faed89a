"""The Graph tab with its Trace button. A trace takes the place of the plain graph until the user goes back."""

from collections.abc import Callable
from typing import Any

import ipywidgets as w

from workbench.tracing import Trace
from workbench.ui.activity import Activity
from workbench.ui.graph import Graph
from workbench.ui.tracing import TraceView
from workbench.ui.widgets import button, hint, on_change, show, styled
from workbench.workspace import Run

ABOUT = "Trace compares this run with its original layer by layer, and finds where the error comes from."


class TracedGraph(Graph):
    children: Any

    def __init__(
        self, activity: Activity, on_trace: Callable[[Trace, Run], None], on_run: Callable[[Run], None]
    ) -> None:
        super().__init__()
        self._activity = activity
        self._on_trace = on_trace
        self._traced_beside: object = None
        """Which run was chosen when the trace was shown."""
        self._model_of_original = ""
        self.trace = activity.button("Trace", ABOUT, self._trace)
        self.original = w.Text(description="Original", placeholder="The Hub name, folder or .onnx it was made from")
        self.about_trace = styled(hint(), "beside")
        self.back = button("Back to the graph", "Close this trace, and show the plain graph", self._close_trace)
        self.view = TraceView(activity, on_run)
        self.view.top.children = [*self.view.top.children, self.back]
        self.tools.children = [*self.tools.children, self.trace, self.original, self.about_trace]
        self._plain = self.children
        on_change(self._offer_trace, self.choices[0])
        on_change(activity.forget_complaint, self.original)
        activity.cancel.observe(lambda _: self._offer_trace(), "disabled")
        self._offer_trace()

    @property
    def shows_trace(self) -> bool:
        return self.view in self.children

    def enter(self, runs: list[Run], current: Run | None) -> None:
        """Keep the trace only while the chosen run is the one that was chosen when the trace was shown."""
        if not (self.shows_trace and _identity(current) == self._traced_beside):
            self._close_trace()

    def show_trace(self, trace: Trace) -> None:
        self._traced_beside = _identity(self._activity.screen.current)
        self.view.show(trace)
        self.children = [self.view]

    def _close_trace(self) -> None:
        screen = self._activity.screen
        super().enter(screen.runs, screen.current)
        self.children = self._plain
        self._offer_trace()

    def _offer_trace(self) -> None:
        run = self._runs.get(self.choices[0].value)
        obstacle = _obstacle(run)
        asks_for_original = run is not None and not obstacle and _takes_original(run)
        self.trace.disabled = bool(obstacle) or self._activity.busy
        self.about_trace.value = obstacle or ABOUT
        show(self.original, asks_for_original)
        show(self.about_trace, not asks_for_original)
        if run and asks_for_original and run.job.model.name != self._model_of_original:
            self._model_of_original = run.job.model.name
            self.original.value = ""  # what was typed is the original of another file

    def _trace(self) -> None:
        run = self._runs[self.choices[0].value]
        typed = self.original.value.strip(' "')
        original = typed if typed and _takes_original(run) else None
        self._on_trace(self._activity.bench.trace(run, original, progress=self._activity.progress), run)


def _takes_original(run: Run) -> bool:
    """Someone's ONNX file does not say what it was made from. A mended run's model is its original already."""
    return run.job.model.is_graph and not run.mended


def _obstacle(run: Run | None) -> str:
    if run is None:
        return "There is no run to trace. To trace a file of your own, use the Doctor tab."
    if not run.number:
        return "A run can be traced once it has ended."
    if run.recipe.target != "onnx":
        return "Only a run that was exported to ONNX can be traced."
    return ""


def _identity(run: Run | None) -> object:
    """A run that was deleted and made again has the same id, and may have another number."""
    return (run.id, run.created) if run else None
