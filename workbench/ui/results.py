"""The Results tab: the verdict, what the user must do, the plots, and the table of runs."""

import zipfile
from functools import partial
from html import escape
from pathlib import Path

import ipywidgets as w

from workbench.bench import Bench
from workbench.core import Listener, Recipe, WorkbenchError
from workbench.core.card import figures_html, finding_html, html_table, needs_action, small_print
from workbench.core.errors import ROUTINE
from workbench.ui.activity import Activity
from workbench.ui.doctor import Apply, Findings
from workbench.ui.listing import columns, rows, trials_table
from workbench.ui.plotted import plots_of
from workbench.ui.widgets import Copy, Download, Table, button, hint, show, styled
from workbench.workspace import Run, saved_folder

WELCOME = (
    "<p><b>No runs yet.</b> Choose what to do on the left, and press Run.</p>"
    "<p>Each run is exported, checked against the original, scored and timed. "
    "The first one also downloads the model.</p>"
)
ELSEWHERE = " \u201cElsewhere\u201d marks a timing from the machine that prepared this workspace."


class Results(w.VBox):
    def __init__(self, bench: Bench, activity: Activity, apply: Apply) -> None:
        self._bench = bench
        self._activity = activity
        screen = activity.screen
        self._screen = screen
        self.headline = w.HTML()
        self.findings = Findings(apply)
        self.notes = styled(w.HTML(), "notes")
        self.plot = styled(w.HTML(), "plot")
        self.unplotted = hint()
        self.table = Table(tick_label="Compare")
        self.table.observe(lambda change: screen.choose(change.new), "current")
        self.table.observe(lambda change: screen.tick(change.new), "ticked")
        self.differences = w.HTML()
        self.download = Download(hint="A zip of the model, its tokenizer and a script that runs it")
        self.download.on_msg(lambda *_: activity.start(partial(self._pack, "flat")))
        self.for_hub = Download(label="For the Hub", hint="The same with a model card, laid out for transformers.js")
        self.for_hub.on_msg(lambda *_: activity.start(partial(self._pack, "hub")))
        activity.cancel.observe(lambda _: self._enable_buttons(), "disabled")
        self.copy = Copy()
        w.jslink((self.table, "current"), (self.copy, "current"))  # in the browser, so that it never lags behind
        self.again = activity.button("Measure again", "Time this run and the original again", self._measure_again)
        self.delete = button("Delete", "Delete the ticked runs, or else the one shown", self._delete)
        self.undo = button("Undo", "", self._undo)
        self.report = Download(label="Report", hint="The ticked runs, or else all, as one HTML file")
        self.csv = Download(label="CSV", hint="The same runs as a table")
        self.report.on_msg(lambda *_: activity.start(partial(self._report, self.report, ".html")))
        self.csv.on_msg(lambda *_: activity.start(partial(self._report, self.csv, ".csv")))
        actions = [self.download, self.for_hub, self.copy, self.again, self.report, self.csv, self.delete, self.undo]
        self.actions = styled(w.HBox(actions), "actions")
        body = [self.headline, self.findings, self.notes, self.plot, self.unplotted, self.table, self.differences]
        super().__init__([styled(w.VBox(body), "scroll"), self.actions])

    @property
    def current(self) -> Run | None:
        return self._screen.current

    @property
    def ticked(self) -> list[Run]:
        return [run for run in self._screen.stored if run.id in self._screen.ticked]

    def draw(self) -> None:
        """Show the screen's state. The plots come last, since they take longest to draw."""
        screen = self._screen
        runs = screen.runs
        run = self.current
        ticked = self.ticked
        self.headline.value = figures_html(run, with_small_print=False) if run else self._why_empty()
        self.findings.fill(run, only_actions=True)
        self.notes.value = _notes(run, runs) if run else ""
        self.differences.value = _differences(ticked) if len(ticked) > 1 else ""
        self.copy.texts = {each.id: each.to_python() for each in runs if each.number}
        with self.table.hold_sync():
            self.table.columns = columns(runs)
            self.table.rows = rows(runs)
            self.table.current = screen.chosen
            self.table.ticked = screen.ticked
        show(self.table, runs)
        show(self.actions, runs or screen.deleted)
        show(self.undo, screen.deleted)
        self.undo.tooltip = f"Bring back {_names(screen.last_deleted)}"
        self.delete.description = f"Delete {len(ticked)} ticked" if ticked else "Delete"
        self._enable_buttons()
        plot, caption = plots_of(screen)
        self.plot.value = plot
        if any(each.timed_elsewhere for each in runs):
            caption += ELSEWHERE
        self.unplotted.value = escape(caption.strip())

    def _why_empty(self) -> str:
        deleted = self._screen.last_deleted
        if self._screen.just_deleted and deleted:
            them = "them" if len(deleted) > 1 else "it"
            return f"<b>Deleted {escape(_names(deleted))}.</b> Undo brings {them} back."
        return "Choose a run in the table." if self._screen.stored else WELCOME

    def _enable_buttons(self) -> None:
        busy = self._activity.busy
        run = self._screen.usable
        self.report.disabled = self.csv.disabled = busy or not self._screen.stored
        self.download.disabled = self.again.disabled = busy or not run
        self.for_hub.disabled = busy or not (run and run.recipe.target == "onnx")
        self.delete.disabled = busy or not self._doomed()

    def _doomed(self) -> list[Run]:
        run = self.current
        return self.ticked or ([run] if run and run.number else [])

    def _delete(self) -> None:
        doomed = self._doomed()
        if doomed:
            self._screen.delete(doomed)

    def _undo(self) -> None:
        try:
            self._screen.undo()
        except WorkbenchError as error:
            self._activity.complain(str(error))

    def _measure_again(self) -> str:
        run = self._screen.usable
        if run:
            self._bench.measure_again(run, progress=self._activity.progress)
        return "It was timed again."

    def _pack(self, layout: str) -> None:
        """Deliver through the button that was pressed, because only that one is waiting for a file."""
        control = self.for_hub if layout == "hub" else self.download
        run = self._screen.usable
        if run:
            control.deliver(_zip(run, layout, self._bench.store.downloads, self._activity.progress))

    def _report(self, control: Download, suffix: str) -> None:
        from workbench.ui.report import write_report

        path = write_report(self.ticked or self._screen.stored, self._bench.store.downloads / "report.html")
        control.deliver(path.with_suffix(suffix))


def _names(runs: list[Run]) -> str:
    return ", ".join(run.name for run in runs)


def _notes(run: Run, runs: list[Run]) -> str:
    """Return what asks nothing of the user, folded into a line that names the data. It opens in the page."""
    notes = [x for x in run.findings if not needs_action(x) and x.code not in ROUTINE]
    lines = small_print(run)
    data = lines.pop(0) if run.quality and not run.quality.out_of else ""
    trials = trials_table(run, runs)
    contents = {
        "details": lines,
        f"{len(notes)} {'note' if len(notes) == 1 else 'notes'}": notes,
        "what the search tried": trials,
    }
    inside = ", ".join(title for title, content in contents.items() if content)
    if not inside:
        return escape(data)
    summary = f"<summary>{escape(data)} <u>Show {inside}</u></summary>"
    body = escape(" ".join(lines)) + "".join(finding_html(note, run, with_code=False) for note in notes) + trials
    return f"<details{'' if run.ok else ' open'}>{summary}{body}</details>"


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
