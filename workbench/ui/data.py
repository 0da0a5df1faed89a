"""The Data tab: how the data is read, the choice of its columns and labels, and the workspace's disk use."""

from html import escape
from typing import Any

import ipywidgets as w

from workbench.bench import Workbench
from workbench.card import disk_text, finding_html
from workbench.run import Finding, Preview, Run
from workbench.tasks import TASKS
from workbench.ui.activity import Activity
from workbench.ui.widgets import button, heading, hint, html_table, show, styled

NONE = ("none", "")


class DataPanel(w.VBox):
    def __init__(self, bench: Workbench, activity: Activity) -> None:
        self._bench, self._activity = bench, activity
        self.look = button("Preview", "Read the data as a run would", self.preview)
        self.use = button("Use this mapping", "Read your labels as these of the model's", self._map)
        self.clear = button("Clear the cache", "Runs stay whole; the next one takes longer", self._clear)
        self.summary, self.rows, self.usage = w.HTML(), w.HTML(), hint()
        self.columns: Any = styled(w.HBox(), "wrap")
        self.labels: Any = styled(w.HBox(), "wrap")
        self.forget()
        rows = styled(w.VBox([self.summary, self.columns, self.labels, w.HBox([self.use]), self.rows]), "scroll")
        self.actions = w.HBox([self.clear])
        super().__init__([w.HBox([self.look]), rows, heading("Workspace"), self.usage, self.actions])

    def enter(self, runs: dict[int, Run], current: Run | None) -> None:
        self.usage.value = escape(disk_text(self._bench.disk_use()))

    def forget(self) -> None:
        self.summary.value, self.rows.value = "Preview shows the first rows, and which column is read as what.", ""
        self.columns.children = self.labels.children = ()
        show(self.use, False)

    def preview(self) -> None:
        self._activity.start(lambda: self._show(self._bench.preview(progress=self._activity.progress)))

    def _show(self, found: Preview) -> None:
        task = TASKS[found.task]
        problem = found.problem and finding_html(Finding(code="data", severity="error", message=found.problem))
        self.summary.value = problem or escape(" ".join([f"{found.count:,} rows, for {found.task}.", *found.notes]))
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

    def _clear(self) -> None:
        def work() -> str:
            self._bench.clear_cache()
            self.enter({}, None)
            return "The cache is empty."

        self._activity.start(work)
