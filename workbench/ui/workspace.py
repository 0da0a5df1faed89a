"""The workspace's disk use, and taking its results to another machine."""

from collections.abc import Callable
from html import escape

import ipywidgets as w

from workbench.bench import Bench
from workbench.core.card import disk_text
from workbench.ui.activity import Activity
from workbench.ui.files import FileField
from workbench.ui.widgets import Download, button, heading, hint

ARCHIVE = 500_000_000, "A results.zip", "Drag it into the file browser, and type its name here."


class Workspace(w.VBox):
    def __init__(self, bench: Bench, activity: Activity, refresh: Callable[[], None]) -> None:
        self._bench, self._activity, self._refresh, self.usage = bench, activity, refresh, hint()
        self.clear = button("Clear the cache", "Runs stay whole; the next one takes longer", self._clear)
        self.save = Download(label="Download results", hint="Every run with its files, to open on another machine")
        self.save.on_msg(lambda *_: activity.start(self._save))
        self.archive = FileField("Results", None, bench.store.folder / "uploads", activity, ARCHIVE)
        self.archive.path.placeholder, self.archive.on_upload = "a results.zip from elsewhere", self._open
        self.archive.layout.flex = "1"
        self.add = button("Open", "Add that archive's runs to this workspace", self._open)
        rows = [w.HBox([self.save, self.clear]), w.HBox([self.archive, self.add])]
        super().__init__([heading("Workspace"), self.usage, *rows])

    def update(self) -> None:
        self.usage.value = escape(disk_text(self._bench.disk_use()))

    def _save(self) -> None:
        path = self._bench.store.downloads / "results.zip"
        self.save.deliver(self._bench.save_results(path, progress=self._activity.progress))

    def _open(self) -> None:
        def work() -> str:
            count = len(self._bench.open_results(self.archive.value or "results.zip"))
            self._refresh()
            return f"Runs opened: {count}."

        self._activity.start(work)

    def _clear(self) -> None:
        def work() -> str:
            self._bench.clear_cache()
            self.update()
            return "The cache is empty."

        self._activity.start(work)
