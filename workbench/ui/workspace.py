"""The workspace's part of the Data tab: its disk use, and archives of its results."""

from collections.abc import Callable
from html import escape

import ipywidgets as w

from workbench.bench import Bench
from workbench.core.card import disk_text
from workbench.ui.activity import Activity
from workbench.ui.inputs import FileField
from workbench.ui.widgets import Download, heading, hint
from workbench.workspace.archive import MAX_UPLOAD_BYTES

ARCHIVE = MAX_UPLOAD_BYTES, "A results.zip", "Drag it into the file browser, and type its name here."


class Workspace(w.VBox):
    """Shows the workspace's disk use, and takes its results to or from another machine."""

    def __init__(self, bench: Bench, activity: Activity, refresh: Callable[[], None]) -> None:
        self._bench = bench
        self._activity = activity
        self._refresh = refresh
        self.usage = hint()
        self.clear = activity.button(
            "Clear the cache", "Runs stay whole, deleted ones go for good, and the next run takes longer", self._clear
        )
        self.save = Download(label="Download results", hint="Every run, to open on another machine")
        self.save.on_msg(lambda *_: activity.start(self._save))
        self.with_rows = w.Checkbox(description="Include my rows of data", indent=False, layout={"width": "auto"})
        self.with_rows.tooltip = "Whoever gets the archive can then read your data, and run on it again"
        self.archive = FileField("Results", None, bench.store.folder / "uploads", activity, ARCHIVE)
        self.archive.path.placeholder = "a results.zip from elsewhere"
        self.archive.layout.flex = "1"
        self.archive.on_upload = lambda: activity.start(self._open)
        self.add = activity.button("Open", "Add that archive's runs to this workspace", self._open)
        rows = [w.HBox([self.save, self.with_rows, self.clear]), w.HBox([self.archive, self.add])]
        super().__init__([heading("Workspace"), self.usage, *rows])

    def update(self) -> None:
        self.usage.value = escape(disk_text(self._bench.disk_use()))

    def _save(self) -> str:
        notes: list[str] = []
        path = self._bench.save_results(
            self._bench.store.downloads / "results.zip",
            data=self.with_rows.value,
            progress=self._activity.progress,
            on_note=notes.append,
        )
        self.save.deliver(path)
        return " ".join(notes)

    def _open(self) -> str:
        count = len(self._bench.open_results(self.archive.value or "results.zip"))
        self._refresh()
        return f"Runs opened: {count}."

    def _clear(self) -> str:
        self._bench.clear_cache()
        self.update()
        return "The cache is empty."
