"""The Data tab: how the data is read, the choice of its columns and labels, and the workspace on disk."""

from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets as w

from workbench.bench import Bench
from workbench.core.card import disk_text, html_table
from workbench.data import Preview
from workbench.tasks import TASKS
from workbench.ui.activity import Activity
from workbench.ui.inputs import FileField
from workbench.ui.widgets import Download, button, heading, hint, on_change, show, styled
from workbench.workspace import Run

NONE = ("none", "")
ARCHIVE = 500_000_000, "A results.zip", "Drag it into the file browser, and type its name here."


class DataPanel(w.VBox):
    def __init__(self, bench: Bench, activity: Activity, refresh: Callable[[], None]) -> None:
        self._bench, self._activity = bench, activity
        self.look = button("Preview", "Read the data as a run would", self.preview)
        self.use = button("Use this mapping", "Read your labels as these of the model's", self._map)
        self.summary, self.rows, self.workspace = w.HTML(), w.HTML(), Workspace(bench, activity, refresh)
        self.columns: Any = styled(w.HBox(), "wrap")
        self.labels: Any = styled(w.HBox(), "wrap")
        self.forget()
        rows = styled(w.VBox([self.summary, self.columns, self.labels, w.HBox([self.use]), self.rows]), "scroll")
        super().__init__([w.HBox([self.look]), rows, self.workspace])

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

        def choose() -> None:
            self._bench.settings.columns = {role: choice.value or None for role, choice in choices.items()}
            self.preview()

        own_data = self._bench.settings.data is not None
        on_change(choose, *choices.values())
        self.columns.children = list(choices.values()) * own_data
        self.labels.children = [
            w.Dropdown(options=found.model_labels, value=name, description=label, tooltip=f"Read {label} as")
            for label, name in found.labels.items()
            if own_data
        ]
        show(self.use, self.labels.children)

    def _map(self) -> None:
        self._bench.settings.labels = {x.description: x.value for x in self.labels.children if x.value}
        self.preview()


class Workspace(w.VBox):
    """Shows the workspace's disk use, and takes its results to or from another machine."""

    def __init__(self, bench: Bench, activity: Activity, refresh: Callable[[], None]) -> None:
        self._bench, self._activity, self._refresh, self.usage = bench, activity, refresh, hint()
        self.clear = activity.button("Clear the cache", "Runs stay whole; the next one takes longer", self._clear)
        self.save = Download(label="Download results", hint="Every run with its files, to open on another machine")
        self.save.on_msg(lambda *_: activity.start(self._save))
        self.archive = FileField("Results", None, bench.store.folder / "uploads", activity, ARCHIVE)
        self.archive.path.placeholder, self.archive.layout.flex = "a results.zip from elsewhere", "1"
        self.archive.on_upload = lambda: activity.start(self._open)
        self.add = activity.button("Open", "Add that archive's runs to this workspace", self._open)
        rows = [w.HBox([self.save, self.clear]), w.HBox([self.archive, self.add])]
        super().__init__([heading("Workspace"), self.usage, *rows])

    def update(self) -> None:
        self.usage.value = escape(disk_text(self._bench.disk_use()))

    def _save(self) -> None:
        path = self._bench.store.downloads / "results.zip"
        self.save.deliver(self._bench.save_results(path, progress=self._activity.progress))

    def _open(self) -> str:
        count = len(self._bench.open_results(self.archive.value or "results.zip"))
        self._refresh()
        return f"Runs opened: {count}."

    def _clear(self) -> str:
        self._bench.clear_cache()
        self.update()
        return "The cache is empty."
