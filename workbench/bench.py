"""The workbench: a model, its data and its runs, free of widgets."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workbench import analysis, archive, bundle, machine, pipeline, preparing, zeros
from workbench.cache import RESULT
from workbench.errors import WorkbenchError
from workbench.jobs import DEFAULT_MODEL, Settings
from workbench.progress import Listener
from workbench.recipe import Recipe
from workbench.run import Finding, Layer, Point, Preview, Repair, Run
from workbench.search import DEFAULT_SECONDS, Goal, Search
from workbench.steps import Steps
from workbench.store import Store
from workbench.tasks import TASKS
from workbench.tasks.data import Data
from workbench.worker import Failed

IDLE_SECONDS = 120
"""How long `predict` keeps its models in memory."""


class Workbench:
    """Shows as the panels when it is the last line of a cell. Nothing is loaded until the first run."""

    def __init__(
        self,
        model: Any = DEFAULT_MODEL,
        *,
        example_inputs: Any = None,
        data: Data = None,
        calibration: Data = None,
        workspace: str | os.PathLike[str] = "workbench-runs",
        task: str | None = None,
        batch_size: int = 1,
        length: int | None = None,
        threads: int | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        columns: Mapping[str, str | int | None] | None = None,
        labels: Mapping[Any, str | int] | None = None,
        max_rows: int | None = None,
    ) -> None:
        model = os.fspath(model) if isinstance(model, os.PathLike) else model
        self.settings = Settings(
            model,
            data,
            calibration,
            task,
            batch_size,
            length,
            threads,
            example_inputs,
            tokenizer,
            columns,
            labels,
            max_rows,
        )
        self.settings.check()
        self.store = Store(Path(workspace))
        self._cancel, self._busy = threading.Event(), threading.RLock()
        self._kept: tuple[Steps, threading.Timer] | None = None
        self._panels: Any = None

    @property
    def runs(self) -> list[Run]:
        """Every run of this workspace, oldest first."""
        return self.store.runs()

    @property
    def model_name(self) -> str:
        model = self.settings.model
        return model if isinstance(model, str) else type(model).__name__

    def preview(self, *, progress: Listener | None = None) -> Preview:
        """How the data will be read. It fetches the model's config, and not its weights."""
        with self.working(progress) as steps:
            return self.settings.preview(steps)

    def run(self, recipe: Recipe | None = None, *, progress: Listener | None = None) -> Run:
        """Carry out a recipe. `progress` is called with the stage's name and the share done, or None."""
        recipe = Recipe() if recipe is None else recipe
        if not isinstance(recipe, Recipe):
            raise WorkbenchError('run() takes a recipe, as in bench.run(wb.Recipe(quantize="int8-dynamic")).')
        with self.working(progress) as steps:
            job = self.settings.job(steps)
            return pipeline.stored(steps, job, recipe) or pipeline.execute(steps, job, recipe)

    def apply(self, run: Run, repair: Repair | Finding, *, progress: Listener | None = None) -> Run:
        """Make a run again, on its own model and data, with a repair that a finding offers, or the finding's first."""
        chosen = next(iter(repair.repairs), None) if isinstance(repair, Finding) else repair
        if not isinstance(chosen, Repair):
            raise WorkbenchError("There is no repair to apply. Give one of a finding's repairs.")
        with self.working(progress) as steps:
            job, recipe = self.settings.job_of(steps, run.job), run.recipe.replace(**chosen.changes)
            return pipeline.stored(steps, job, recipe) or pipeline.execute(steps, job, recipe)

    def search(
        self,
        max_drop: float = 1.0,
        *,
        objective: str = "latency",
        time_budget: float = DEFAULT_SECONDS,
        progress: Listener | None = None,
        on_run: Callable[[Run], Any] | None = None,
    ) -> Run:
        """The run of least "latency" or "size" that loses at most `max_drop` points, found within so many seconds.

        `on_run` is called with each trial as it ends. Trials are stored, so calling again resumes.
        """
        goal = Goal(max_drop, objective, time_budget)
        with self.working(progress) as steps:
            return Search(steps, self.settings, goal, on_run).run()

    def layers(self, run: Run, *, progress: Listener | None = None) -> list[Layer]:
        """A run's linear layers and embedding tables, the most sensitive to quantization first."""
        run.require_ok("analyse")
        with self.working(progress) as steps:
            return analysis.layers(steps, self.settings.job_of(steps, run.job), run.recipe, run.folder)

    def patterns(self, run: Run, *, progress: Listener | None = None) -> Mapping[str, Any]:
        """For each of a run's linear layers, an array of outputs by inputs that is false where a weight is zero."""
        run.require_ok("analyse")
        with self.working(progress) as steps:
            return zeros.patterns(steps, self.settings.job_of(steps, run.job), run.recipe)

    def sparsity_curve(
        self,
        sparsities: Sequence[float] = zeros.SPARSITIES,
        *,
        block: tuple[int, int] = (16, 1),
        progress: Listener | None = None,
    ) -> list[Point]:
        """The whole model's latency in sparse TVM at each sparsity, beside dense ONNX Runtime."""
        with self.working(progress) as steps:
            return zeros.curve(steps, self.settings.job(steps), block, sparsities)

    def save_pytorch(self, run: Run, folder: str | os.PathLike[str], *, progress: Listener | None = None) -> Path:
        """Write a pruned run's float PyTorch model and tokenizer, for `wb.load_pruned`."""
        run.require_ok("save")
        if run.job.model.kind != "checkpoint":
            raise WorkbenchError("Only a checkpoint's pruned weights can be saved. Give the model as a folder.")
        if run.recipe.prune == "none":
            raise WorkbenchError("This run was not pruned, so its PyTorch model is the original. Load that one.")
        with self.working(progress) as steps:
            order = preparing.prepare(steps, self.settings.job_of(steps, run.job), run.recipe)
            paths = [*(order.original.folder / "files").iterdir(), *order.weights.folder.iterdir()]
            return bundle.write({path.name: path for path in paths if path.name != RESULT}, Path(folder).expanduser())

    def predict(
        self, run: Run, text: str = "", pair: str | None = None, *, progress: Listener | None = None
    ) -> dict[str, dict[str, float]]:
        """The answer to a text, as numbers by name, under "original" and under "run". A module takes no text."""
        run.require_ok("try")
        if run.untrusted and run.recipe.target != "onnx":
            raise WorkbenchError(
                "Loading this run's file can run code. If you trust its archive, open it with trust=True."
            )
        task = TASKS[run.job.task]
        if task.name == "module" and text:
            raise WorkbenchError("This model has no tokenizer. Leave the text out to try its example inputs.")
        if task.name != "module" and not (text.strip() and ((pair or "").strip() or not task.needs_pair)):
            raise WorkbenchError(f"Give the {' and the '.join(task.prompts[: 1 + task.needs_pair]).lower()}.")
        pair = pair if task.prompts[1] else None
        with self._busy:
            steps, timer = self._kept or (self._steps(progress), None)
            if timer:
                timer.cancel()
            self._cancel.clear()
            steps.listener = progress or _ignore
            self._kept = steps, threading.Timer(IDLE_SECONDS, self._release)
            self._kept[1].daemon = True
            try:
                inputs = (self.settings.job_of(steps, run.job), run.recipe, run.folder, text, pair)
                return steps.call("Asking both models", "tasks.predict:predict", *inputs, torch=True)
            except Failed as failure:
                raise WorkbenchError(f"The models could not answer. {failure}") from None
            finally:
                self._kept[1].start()

    def delete(self, run: Run) -> None:
        """Remove a run and its files from the workspace."""
        self.store.delete(run)

    def report(self, path: str | os.PathLike[str] = "report.html", runs: Sequence[Run] | None = None) -> Path:
        """Write these runs, or else all, as one HTML file that opens offline, and their table as CSV beside it."""
        from workbench.ui.report import write_report

        numbers, chosen = {run.id: n for n, run in enumerate(self.runs, 1)}, self.runs if runs is None else runs
        if not chosen or not all(isinstance(run, Run) for run in chosen):
            raise WorkbenchError("There are no runs to report on. Make one, or give a list of runs.")
        numbered = {numbers.get(run.id, len(numbers) + n): run for n, run in enumerate(chosen, 1)}
        return write_report(numbered, Path(path).expanduser())

    def save_results(self, path: str | os.PathLike[str] = "results.zip", *, progress: Listener | None = None) -> Path:
        """Write every run, with its files, to one zip."""
        with self.working(progress) as steps:
            return archive.save(self.store, Path(path).expanduser(), steps.listener)

    def open_results(self, path: str | os.PathLike[str], *, trust: bool = False) -> list[Run]:
        """Add the runs of such a zip. With `trust`, its PyTorch and TVM files may be loaded, which can run code."""
        with self.working():
            return archive.open_into(self.store, Path(path).expanduser(), trust)

    def disk_use(self) -> dict[str, int]:
        """Bytes in the workspace: of "runs", of the "cache", and of "data"."""
        return self.store.disk_use()

    def clear_cache(self) -> None:
        """Remove what can be made again. Runs stay whole."""
        with self.working():
            self.store.clear_cache()

    def cancel(self) -> None:
        """Stop the work that another thread is waiting for. That call raises `Cancelled`."""
        self._cancel.set()

    def _steps(self, progress: Listener | None) -> Steps:
        return Steps(self.store, self.settings.threads or machine.cpu_count(), self._cancel, progress or _ignore)

    def _release(self) -> None:
        with self._busy:
            if self._kept:
                self._kept[1].cancel()
                self._kept[0].rest()
            self._kept = None

    @contextmanager
    def working(self, progress: Listener | None = None) -> Iterator[Steps]:
        """For the package's own use: holds the workspace and its workers."""
        with self._busy:
            self._cancel.clear()
            self._release()
            try:
                with self._steps(progress).session() as steps:
                    yield steps
            except Failed as failure:
                raise WorkbenchError(str(failure.finding or failure)) from None
            except OSError as error:
                raise WorkbenchError(f"Cannot use the workspace {self.store.folder}: {error}.") from None

    def _repr_mimebundle_(self, **options: Any) -> Any:
        from workbench.ui.app import App

        self._panels = self._panels or App(self)
        self._panels.refresh()
        return self._panels._repr_mimebundle_(**options) | {"text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"Workbench({self.model_name!r}, workspace={str(self.store.folder)!r})"


def _ignore(stage: str, fraction: float | None) -> None:
    pass
