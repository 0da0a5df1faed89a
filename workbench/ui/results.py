"""The Results tab: headline figures, plots, and the table of runs."""

import zipfile
from collections.abc import Callable
from pathlib import Path

import ipywidgets as w

from workbench.bench import Bench
from workbench.core import Listener, Recipe
from workbench.core.card import figures_html, html_table
from workbench.ui.activity import Activity
from workbench.ui.doctor import Apply, Findings
from workbench.ui.listing import COLUMNS, comparable, rows
from workbench.ui.widgets import Copy, Download, Table, button, show, styled
from workbench.workspace import Run, saved_folder

WELCOME = (
    "<p><b>No runs yet.</b> Choose what to do on the left, and press Run.</p>"
    "<p>Each run is exported, checked against the original, scored and timed. "
    "The first one also downloads the model.</p>"
)


class Results(w.VBox):
    def __init__(self, bench: Bench, activity: Activity, refresh: Callable[[], None], apply: Apply) -> None:
        self._bench, self._activity, self._refresh = bench, activity, refresh
        self.runs: dict[int, Run] = {}
        self.headline, self.plot, self.notes = w.HTML(), styled(w.HTML(), "plot"), styled(w.HTML(), "status")
        self.findings = Findings(apply)
        self.table = Table(columns=COLUMNS, tick_label="Compare")
        self.download = Download(hint="A zip of the model, its tokenizer and a script that runs it")
        self.download.on_msg(lambda *_: activity.start(self._pack))
        activity.cancel.observe(lambda _: self._offer_download(), "disabled")
        self.copy = Copy()
        self.delete = button("Delete", "Delete the ticked runs, or else the one shown", self._delete)
        self.report = Download(label="Report", hint="The ticked runs, or else all, as one HTML file")
        self.csv = Download(label="CSV", hint="The same runs as a table")
        for control, suffix in ((self.report, ".html"), (self.csv, ".csv")):
            control.on_msg(lambda control, *_, suffix=suffix: activity.start(lambda: self._report(control, suffix)))
        self.actions = w.HBox([self.download, self.copy, self.report, self.csv, self.delete])
        self.table.observe(lambda _: self.draw(), ["current", "ticked"])
        super().__init__([self.headline, self.plot, self.table, self.notes, self.findings, self.actions])

    @property
    def current(self) -> Run | None:
        return next((run for run in self.runs.values() if run.id == self.table.current), None)

    @property
    def ticked(self) -> dict[int, Run]:
        return {number: run for number, run in self.runs.items() if run.id in self.table.ticked}

    def load(self, runs: dict[int, Run], select: Run | None) -> None:
        self.runs = runs
        self.table.rows = rows(runs)[::-1]
        chosen = (select or self.current or next(reversed(runs.values()))).id if runs else ""
        if chosen == self.table.current:
            self.draw()
        self.table.current = chosen

    def draw(self) -> None:
        run, ticked = self.current, self.ticked
        for widget in (self.plot, self.table, self.notes, self.findings, self.actions):
            show(widget, run)
        self.delete.description = f"Delete {len(ticked)} ticked" if ticked else "Delete"
        self.delete.button_style = ""
        if run is None:
            self.headline.value = WELCOME
            return
        self.headline.value = figures_html(run)
        self.notes.value = _differences(ticked) if len(ticked) > 1 else ""
        self.findings.fill(None if len(ticked) > 1 else run, routine=False)
        self.findings.layout.max_height = "130px" if run.ok else "320px"
        self.copy.text = run.to_python()
        self._offer_download()
        self.plot.value = ""
        if run.ok:
            from workbench.ui.plots import overview  # matplotlib takes a second, which an empty panel need not wait

            chosen = {n: other for n, other in self.runs.items() if not ticked or n in ticked or other is run}
            self.plot.value = overview({n: other for n, other in chosen.items() if comparable(other, run)}, run)

    def _offer_download(self) -> None:
        self.report.disabled = self.csv.disabled = self._activity.busy
        self.download.disabled = self._activity.busy or not (self.current and self.current.ok)

    def _delete(self) -> None:
        if not self.delete.button_style:
            self.delete.description, self.delete.button_style = "Press again to delete", "danger"
            return
        for run in self.ticked.values() or filter(None, [self.current]):
            self._bench.delete(run)
        self.table.ticked = []
        self._refresh()

    def _pack(self) -> None:
        if run := self.current:
            self.download.deliver(_zip(run, self._bench.store.downloads, self._activity.progress))

    def _report(self, control: Download, suffix: str) -> None:
        from workbench.ui.report import write_report

        ticked = list(self.ticked.values())
        path = write_report(self._bench.runs, ticked or None, self._bench.store.downloads / "report.html")
        control.deliver(path.with_suffix(suffix))


def _zip(run: Run, folder: Path, progress: Listener) -> Path:
    folder.mkdir(exist_ok=True)
    for earlier in folder.glob("model-*.zip"):
        earlier.unlink()
    path, files = folder / f"model-{run.id}.zip", saved_folder.contents(run)
    with zipfile.ZipFile(path, "w") as archive:
        for index, (name, content) in enumerate(files.items()):
            progress("Packing the download", index / len(files))
            if isinstance(content, Path):
                archive.write(content, name)
            else:
                archive.writestr(name, content)
    return path


def _differences(runs: dict[int, Run]) -> str:
    """Return an HTML table of the settings in which the runs differ."""
    settings = [
        {"model": run.job.model.name, "data": run.job.data.name, "calibration": run.job.calibration.name}
        | run.job.model_dump(include={"batch_size", "length", "threads"})
        | {name: getattr(run.recipe, name) for name in Recipe.model_fields}
        for run in runs.values()
    ]
    table = [[name, *(str(setting[name]) for setting in settings)] for name in settings[0]]
    table = [row for row in table if len(set(row[1:])) > 1]
    return html_table(["Differs in", *(f"#{n}" for n in runs)], table) if table else "The settings are the same."
