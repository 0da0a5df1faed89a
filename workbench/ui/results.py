"""The Results tab: headline figures, plots, and the table of runs."""

import zipfile
from collections.abc import Callable
from html import escape
from pathlib import Path

import ipywidgets as w

from workbench.bench import Bench
from workbench.core import Listener, Recipe, WorkbenchError
from workbench.core.card import figures_html, html_table, warnings_html
from workbench.ui.activity import Activity
from workbench.ui.doctor import Apply, Findings
from workbench.ui.listing import COLUMNS, difference, on_one_scale, rows, trials_table
from workbench.ui.plots import overview
from workbench.ui.widgets import Copy, Download, Table, button, hint, show, styled
from workbench.workspace import Run, saved_folder

WELCOME = (
    "<p><b>No runs yet.</b> Choose what to do on the left, and press Run.</p>"
    "<p>Each run is exported, checked against the original, scored and timed. "
    "The first one also downloads the model.</p>"
)


class Results(w.VBox):
    def __init__(self, bench: Bench, activity: Activity, refresh: Callable[[], None], apply: Apply) -> None:
        self._bench = bench
        self._activity = activity
        self._refresh = refresh
        self.runs: list[Run] = []
        self._deleted: list[Run] = []
        self.headline = w.HTML()
        self.plot = styled(w.HTML(), "plot")
        self.notes = w.HTML()
        self.unplotted = hint()
        self.findings = Findings(apply)
        self.table = Table(columns=COLUMNS, tick_label="Compare")
        self.download = Download(hint="A zip of the model, its tokenizer and a script that runs it")
        self.download.on_msg(lambda *_: activity.start(lambda: self._pack("flat")))
        self.for_hub = Download(label="For the Hub", hint="The same with a model card, laid out for transformers.js")
        self.for_hub.on_msg(lambda *_: activity.start(lambda: self._pack("hub")))
        activity.cancel.observe(lambda _: self._enable_buttons(), "disabled")
        self.copy = Copy()
        w.jslink((self.table, "current"), (self.copy, "current"))  # in the browser, so that it never lags behind
        self.again = activity.button("Measure again", "Time this run and the original again", self._measure_again)
        self.delete = button("Delete", "Delete the ticked runs, or else the one shown", self._delete)
        self.undo = button("Undo", "Bring back what was last deleted", self._undo)
        self.report = Download(label="Report", hint="The ticked runs, or else all, as one HTML file")
        self.csv = Download(label="CSV", hint="The same runs as a table")
        for control, suffix in ((self.report, ".html"), (self.csv, ".csv")):
            control.on_msg(lambda control, *_, suffix=suffix: activity.start(lambda: self._report(control, suffix)))
        actions = [self.download, self.for_hub, self.copy, self.again, self.report, self.csv, self.delete, self.undo]
        self.actions = w.HBox(actions)
        self.table.observe(lambda _: self.draw(), ["current", "ticked"])
        self.details = styled(w.VBox([self.findings, self.notes]), "details")
        body = styled(w.VBox([self.headline, self.plot, self.unplotted, self.table, self.details]), "scroll")
        super().__init__([body, self.actions])

    @property
    def current(self) -> Run | None:
        return next((run for run in self.runs if run.id == self.table.current), None)

    @property
    def ticked(self) -> list[Run]:
        return [run for run in self.runs if run.id in self.table.ticked]

    def load(self, runs: list[Run], select: Run | None) -> None:
        """List these runs, and show the one to select, or else the one that was shown. After a deletion none is."""
        self.runs = on_one_scale(runs)
        self.table.rows = rows(self.runs)
        self.copy.texts = {run.id: run.to_python() for run in runs}
        chosen = select or self.current or (runs[-1] if runs and not self._deleted else None)
        if (chosen.id if chosen else "") == self.table.current:
            self.draw()
        self.table.current = chosen.id if chosen else ""

    def show_unfinished(self, run: Run) -> None:
        """Show the figures of the run in progress, as far as they are known."""
        self.headline.value = figures_html(run)
        for widget in (self.plot, self.unplotted, self.details):
            widget.layout.visibility = "hidden"

    def draw(self) -> None:
        run = self.current
        ticked = self.ticked
        show(self.table, self.runs)
        show(self.actions, self.runs or self._deleted)
        show(self.undo, self._deleted)
        for widget in (self.plot, self.unplotted, self.details):
            widget.layout.visibility = None
        self._enable_buttons()
        self.delete.description = f"Delete {len(ticked)} ticked" if ticked else "Delete"
        self.findings.fill(run, routine=False)
        self.notes.value = _differences(ticked) if len(ticked) > 1 else trials_table(run, self.runs) if run else ""
        self.details.layout.max_height = "84px" if run and run.ok else "280px"
        self.table.layout.order = "0" if run and run.ok else "1"  # a failure's reason comes first
        deleted = f"<b>Deleted {escape(', '.join(x.name for x in self._deleted))}.</b> Undo brings it back."
        self.headline.value = warnings_html(run) + figures_html(run) if run else deleted if self._deleted else WELCOME
        self.plot.value = self.unplotted.value = ""
        if run and run.ok:
            chosen = [other for other in self.runs if other.ok and (not ticked or other in ticked or other is run)]
            self.plot.value = overview([other for other in chosen if not difference(other, run)], run)
            left_out: dict[str, list[str]] = {}
            for other in chosen:
                reason = difference(other, run)
                if reason:
                    left_out.setdefault(reason, []).append(f"#{other.number}")
            reasons = "; ".join(f"{', '.join(numbers)} ({reason})" for reason, numbers in left_out.items())
            self.unplotted.value = f"Not in these plots: {reasons}." if reasons else ""

    def _enable_buttons(self) -> None:
        busy = self._activity.busy
        run = self.current
        self.report.disabled = self.csv.disabled = busy or not self.runs
        self.download.disabled = self.again.disabled = busy or not (run and run.ok)
        self.for_hub.disabled = self.download.disabled or not (run and run.recipe.target == "onnx")
        self.delete.disabled = busy or not (run or self.ticked)

    def _delete(self) -> None:
        """Delete the ticked runs or the one shown, and then show none, so that a second click finds nothing."""
        doomed = self.ticked or list(filter(None, [self.current]))
        if doomed:
            for run in doomed:
                self._bench.delete(run)
            self._deleted = doomed
            with self.table.hold_trait_notifications():
                self.table.ticked = []
                self.table.current = ""
            self._refresh()

    def _undo(self) -> None:
        deleted = self._deleted
        self._deleted = []
        try:
            restored = [self._bench.restore(run) for run in deleted]
            self.table.current = restored[-1].id if restored else self.table.current
        except WorkbenchError as error:
            self._activity.complain(str(error))
        self._refresh()

    def _measure_again(self) -> str:
        run = self.current
        if run:
            self._bench.measure_again(run, progress=self._activity.progress)
            self._refresh()
        return "It was timed again."

    def _pack(self, layout: str) -> None:
        """Deliver through the button that was pressed, because only that one is waiting for a file."""
        control = self.for_hub if layout == "hub" else self.download
        run = self.current
        if run:
            control.deliver(_zip(run, layout, self._bench.store.downloads, self._activity.progress))

    def _report(self, control: Download, suffix: str) -> None:
        from workbench.ui.report import write_report

        path = write_report(self.ticked or self.runs, self._bench.store.downloads / "report.html")
        control.deliver(path.with_suffix(suffix))


def _zip(run: Run, layout: str, folder: Path, progress: Listener) -> Path:
    folder.mkdir(exist_ok=True)
    for earlier in folder.glob("model-*.zip"):
        earlier.unlink()
    path = folder / f"model-{run.id}.zip"
    with saved_folder.contents(run, layout) as files, zipfile.ZipFile(path, "w") as archive:
        for index, (name, content) in enumerate(files.items()):
            progress("Packing the download", index / len(files))
            if isinstance(content, Path):
                archive.write(content, name)
            else:
                archive.writestr(name, content)
    return path


def _differences(runs: list[Run]) -> str:
    """Return an HTML table of the settings in which the runs differ."""
    settings = [
        {"model": run.job.model.name, "data": run.job.data.name, "calibration": run.job.calibration.name}
        | run.job.model_dump(include={"batch_size", "length", "threads"})
        | {name: getattr(run.recipe, name) for name in Recipe.model_fields}
        for run in runs
    ]
    table = [[name, *(str(setting[name]) for setting in settings)] for name in settings[0]]
    table = [row for row in table if len(set(row[1:])) > 1]
    return (
        html_table(["Differs in", *(f"#{run.number}" for run in runs)], table)
        if table
        else "The settings are the same."
    )
