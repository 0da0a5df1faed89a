"""The Search panel: a budget of quality and of time."""

from collections.abc import Callable

import ipywidgets as w

from workbench.search import DEFAULT_SECONDS
from workbench.ui.widgets import button, heading, hint


class GoalPanel(w.VBox):
    def __init__(self, search: Callable[[], None]) -> None:
        self.max_drop = w.BoundedFloatText(1.0, min=0, max=100, step=0.25, description="Max drop")
        self.start = button("Search", "Try recipes until the best within the budget is found", search)
        self.objective = w.Dropdown(
            options={"Least latency": "latency", "Least size": "size"}, description="Search for"
        )
        self.minutes = w.BoundedFloatText(DEFAULT_SECONDS / 60, min=0.5, max=600, description="Minutes")
        self.advanced = [self.objective, self.minutes, hint("A search that is cut short resumes when started again.")]
        about = hint("Finds the best recipe within these points.")
        super().__init__([heading("Or search"), w.HBox([self.max_drop, self.start]), about])
