"""The Search panel: a budget of quality and of time."""

import ipywidgets as w

from workbench.pipeline.search.goal import DEFAULT_SECONDS
from workbench.ui.activity import Activity
from workbench.ui.controls import Controls
from workbench.ui.widgets import hint, on_change, styled
from workbench.ui.work import Job


class GoalPanel(w.VBox):
    def __init__(self, activity: Activity, search: Job, controls: Controls) -> None:
        self._controls = controls
        self.max_drop = w.BoundedFloatText(1.0, min=0, max=100, step=0.25, description="May lose")
        self.start = activity.button("Search", "Try recipes until the best within the budget is found", search)
        objectives = {"Least latency": "latency", "Least size": "size"}
        self.objective = w.Dropdown(options=objectives, description="Search for")
        self.minutes = w.BoundedFloatText(DEFAULT_SECONDS / 60, min=0.5, max=600, description="Minutes")
        self.by_name = {"max drop": self.max_drop, "objective": self.objective, "minutes": self.minutes}
        self.advanced = [self.objective, self.minutes, hint("A search that is cut short resumes when started again.")]
        self.about = hint()
        super().__init__([w.HBox([self.max_drop, self.start]), self.about])
        styled(self, "goal")
        on_change(self._explain, controls.target, self.objective)
        controls.observe(lambda _: self._explain(), "keep_float")
        self._explain()

    def _explain(self) -> None:
        best = "fastest" if self.objective.value == "latency" else "smallest"
        about = f"Finds the {best} recipe within these points."
        if self._controls.target.value != "onnx":
            about += " It makes ONNX, and not your target."
        if self._controls.keep_float:
            about += " It ignores your Float ticks."
        self.about.value = about
