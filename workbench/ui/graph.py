"""The Graph tab: one run in Netron, or two side by side."""

import ipywidgets as w

from workbench.run import Run
from workbench.targets import TARGETS
from workbench.ui.links import publish
from workbench.ui.widgets import Netron, hint, show, styled


class Graph(w.VBox):
    def __init__(self) -> None:
        self._runs: dict[str, Run] = {}
        self.choices = [w.Dropdown(description="Run"), w.Dropdown(description="Beside it")]
        self.frames = [Netron(), Netron()]
        self.panes = [styled(w.VBox([frame]), "graph") for frame in self.frames]
        self.about = hint()
        for choice in self.choices:
            choice.observe(lambda _: self._draw(), "value")
        super().__init__([w.HBox(self.choices), styled(w.HBox(self.panes), "fill"), self.about])

    def enter(self, runs: dict[int, Run], current: Run | None) -> None:
        """Netron lays out a graph only when it is in view, so it is loaded as the tab opens."""
        runs = {number: run for number, run in runs.items() if run.ok}
        self._runs = {run.id: run for run in runs.values()}
        options = [(f"#{number} {run.recipe.label}", run.id) for number, run in runs.items()]
        first, second = self.choices
        beside = second.value
        first.options, second.options = options, [("nothing", ""), *options]
        second.value = beside if beside in self._runs else ""
        first.value = current.id if current and current.ok else next(reversed(self._runs), None)
        self.about.value = "Scroll to move; click a node for its layer." if runs else "Make a run to see its graph."
        self._draw()

    def _draw(self) -> None:
        for choice, frame, pane in zip(self.choices, self.frames, self.panes, strict=True):
            run = self._runs.get(choice.value)
            show(pane, run)
            path = run and run.folder / TARGETS[run.recipe.target].outline
            frame.path, frame.link = (str(path), publish(path)) if path else ("", "")
