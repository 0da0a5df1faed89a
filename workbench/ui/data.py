"""The Data tab: how the data is read, and the choice of its columns and labels."""

from typing import Any

import ipywidgets as w

from workbench.bench import Bench
from workbench.core.card import html_table
from workbench.data import Preview
from workbench.tasks import TASKS
from workbench.ui.activity import Activity
from workbench.ui.widgets import button, show, styled
from workbench.ui.workspace import Workspace
from workbench.workspace import Run

NONE = ("none", "")


class DataPanel(w.VBox):
    def __init__(self, bench: Bench, activity: Activity, workspace: Workspace) -> None:
        self._bench, self._activity = bench, activity
        self.look = button("Preview", "Read the data as a run would", self.preview)
        self.use = button("Use this mapping", "Read your labels as these of the model's", self._map)
        self.summary, self.rows, self.workspace = w.HTML(), w.HTML(), workspace
        self.columns: Any = styled(w.HBox(), "wrap")
        self.labels: Any = styled(w.HBox(), "wrap")
        self.forget()
        rows = styled(w.VBox([self.summary, self.columns, self.labels, w.HBox([self.use]), self.rows]), "scroll")
        super().__init__([w.HBox([self.look]), rows, workspace])

    def enter(self, runs: dict[int, Run], current: Run | None) -> None:
        self.workspace.update()

    def forget(self) -> None:
        self.summary.value, self.rows.value = "Preview shows the first rows, and which column is read as what.", ""
        self.columns.children = self.labels.children = ()
        show(self.use, False)

    def preview(self) -> None:
        self._activity.start(lambda: self._show(self._bench.preview(progress=self._activity.progress)))

    def _show(self, found: Preview) -> None:
        task = TASKS[found.task]
        self.summary.value = found.summary_html()
        self.rows.value = html_table(found.header, found.rows)
        titles = {"text": task.prompts[0].partition(" with")[0], "pair": task.prompts[1], "label": "Label"}
        options = [NONE, *((name, name) for name in found.header)]
        choices = {
            role: w.Dropdown(options=options, value=found.columns[role] or "", description=title)
            for role, title in titles.items()
            if title and (role != "label" or task.label_column)
        }

        def choose(_: Any) -> None:
            self._bench.settings.columns = {role: choice.value or None for role, choice in choices.items()}
            self.preview()

        own = self._bench.settings.data is not None
        for choice in choices.values():
            choice.observe(choose, "value")
        self.columns.children = list(choices.values()) * own
        self.labels.children = [
            w.Dropdown(options=found.model_labels, value=name, description=label, tooltip=f"Read {label} as")
            for label, name in found.labels.items()
            if own
        ]
        show(self.use, self.labels.children)

    def _map(self) -> None:
        self._bench.settings.labels = {x.description: x.value for x in self.labels.children if x.value}
        self.preview()
