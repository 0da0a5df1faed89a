"""The Data tab: how the data is read, the choice of its columns and labels, and the workspace on disk."""

from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets as w

from workbench.bench import Bench
from workbench.core.card import html_table
from workbench.data import Preview, is_path, name_of
from workbench.pipeline.settings import READ_OPTIONS
from workbench.tasks import TASKS
from workbench.ui.activity import Activity
from workbench.ui.listing import short_name
from workbench.ui.widgets import button, on_change, show, styled
from workbench.ui.workspace import Workspace
from workbench.workspace import Run

ENCODINGS = ("cp1250", "cp1251", "cp1252", "cp1254", "mac_roman", "shift_jis", "gb18030")
NONE = ("none", "")


class DataPanel(w.VBox):
    def __init__(self, bench: Bench, activity: Activity, refresh: Callable[[], None]) -> None:
        self._bench, self._activity = bench, activity
        self.look = button("Preview", "Read the data as a run would", self.preview)
        self.use = button("Use this mapping", "Accept the suggested mapping of your labels to the model's", self._map)
        self.summary, self.rows, self.workspace = w.HTML(), w.HTML(), Workspace(bench, activity, refresh)
        self.columns: Any = styled(w.HBox(), "wrap")
        self.labels: Any = styled(w.HBox(), "wrap")
        self.forget()
        rows = styled(w.VBox([self.summary, self.columns, self.labels, w.HBox([self.use]), self.rows]), "scroll")
        super().__init__([w.HBox([self.look]), rows, self.workspace])

    def enter(self, runs: list[Run], current: Run | None) -> None:
        self.workspace.update()

    def forget(self) -> None:
        self.summary.value, self.rows.value = "Preview shows the first rows, and which column is read as what.", ""
        self.columns.children = self.labels.children = ()
        show(self.use, False)

    def preview(self) -> None:
        """Read the data with the choices as they stand. One that is made meanwhile has it read again."""

        def choices() -> list[Any]:
            return [getattr(self._bench.settings, name) for name in READ_OPTIONS]

        def work() -> None:
            read_with = None
            while read_with != choices():
                read_with, found = choices(), self._bench.preview(progress=self._activity.progress)
            self._show(found)

        self._activity.start(work)

    def _choose(self, **settings: Any) -> None:
        for name, value in settings.items():
            setattr(self._bench.settings, name, value)
        self.preview()

    def _show(self, found: Preview) -> None:
        task, settings = TASKS[found.task], self._bench.settings
        data = escape(f"{short_name(name_of(settings.data))}, read for {self._bench.model_name}")
        self.summary.value = f"<b>{data}.</b> {found.summary_html()}"
        self.rows.value = html_table(found.header, found.rows, found.pictures)
        if settings.data is None or not found.columns:
            return
        sheet = w.Dropdown(options=found.sheets, description="Sheet")
        if found.sheets and (settings.sheet or found.sheets[0]).casefold() != found.sheets[0].casefold():
            sheet.value = None  # the chosen sheet is not in the file, so any of these is a change
        encoding = w.Combobox(settings.encoding or "", options=ENCODINGS, description="Encoding")
        encoding.placeholder, encoding.continuous_update = "UTF-8, or else cp1252", False
        on_change(lambda: self._choose(encoding=encoding.value.strip() or None), encoding)
        header = w.BoundedIntText(found.header_row, max=10**6, description="Header row", tooltip="0 if there is none")
        on_change(lambda: self._choose(sheet=sheet.value, header_row=None, columns=None, labels=None), sheet)
        on_change(lambda: self._choose(header_row=header.value, columns=None, labels=None), header)
        titles = {"text": task.prompts[0].partition(" with")[0], "pair": task.prompts[1], "label": "Label"}
        options = [NONE, *((name, name) for name in found.header)]
        roles = {
            role: w.Dropdown(options=options, value=found.columns[role] or "", description=title)
            for role, title in titles.items()
            if title and (role != "label" or task.label_column)
        }
        on_change(lambda: self._choose(columns={role: x.value or None for role, x in roles.items()}), *roles.values())
        sheets = [sheet] * (len(found.sheets) > 1 or (bool(found.sheets) and sheet.value is None))
        self.columns.children = sheets + [header, encoding] * is_path(settings.data) + [*roles.values()]
        options = [("leave out", ""), *((name, name) for name in found.model_labels)]
        self.labels.children = [
            w.Dropdown(options=options, value=name or "", description=label, tooltip=f"Read {label} as")
            for label, name in found.labels.items()
        ]
        on_change(self._map, *self.labels.children)
        show(self.use, self.labels.children and found.problem)

    def _map(self) -> None:
        self._choose(labels={x.description: x.value or None for x in self.labels.children})
