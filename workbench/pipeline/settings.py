"""Settles what a run is made from: finds the model, reads the data, and checks the settings."""

import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from workbench import data
from workbench.checkpoints import Config, read_config, saved_config
from workbench.core import Examples, Job, Recipe, Rows, Source, StageFailed, WorkbenchError
from workbench.core.examples import well_formed
from workbench.core.job import DERIVED, EXAMPLE, FITTING, SAMPLE, SET_ASIDE, TRAINING
from workbench.data import Data, Preview, ReadOptions, sources
from workbench.engine import digest, machine
from workbench.measure import own_metric
from workbench.models import adapters, hub, live, setfit
from workbench.models.fingerprints import fingerprint_by_times
from workbench.models.local import local_source
from workbench.pipeline.rows import kept_apart
from workbench.pipeline.search import rows as search_rows
from workbench.tasks import ANY_MODEL, HEADLESS, MODULE_WITH_DATA, TASKS, Task, find_task, task_named
from workbench.workspace import Session

DEFAULT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
READ_OPTIONS = ("columns", "labels", "max_rows", "sheet", "header_row", "encoding")
LIMITS = {"batch_size": 512, "length": 4096, "threads": 256, "max_rows": 100_000}
SNAPSHOTS: set[tuple[str, Path]] = set()
"""The fingerprint and the folder of each module that this process has pickled."""


@dataclass
class Settings:
    model: Any = DEFAULT_MODEL
    """A Hub name, a path, a live module, or a function that gives a module and its example inputs."""
    data: Data = None
    calibration: Data = None
    task: str | None = None
    batch_size: int = 1
    length: int | None = None
    """The length to time at. None means the data's median."""
    threads: int | None = None
    """The number of threads to run on. None means one for each core."""
    example_inputs: Any = None
    tokenizer: Any = None
    columns: Mapping[str, Any] | None = None
    labels: Mapping[Any, Any] | None = None
    max_rows: int | None = None
    sheet: str | None = None
    header_row: int | None = None
    """The number of the row that names the columns, 0 if there is none, or None to find it."""
    encoding: str | None = None
    metric: Callable[..., float] | None = None
    trust: bool = False
    """Whether a pickle that comes with the model may be loaded, which can run any code."""
    prefix: str | None = None
    """What is put before every text, such as T5's instruction."""
    _loaders: dict[int, sources.Loader] = field(default_factory=dict, repr=False)
    _downloaded: dict[tuple[str, bool], Source] = field(default_factory=dict, repr=False)

    def check(self) -> None:
        for name, limit in LIMITS.items():
            value = getattr(self, name)
            if (value is not None or name == "batch_size") and not (isinstance(value, int) and 1 <= value <= limit):
                raise WorkbenchError(f"{name}={value!r} cannot work. Give a whole number from 1 to {limit}.")
        if not (self.header_row is None or (isinstance(self.header_row, int) and self.header_row >= 0)):
            raise WorkbenchError("header_row is the number of the row that names the columns, or 0 if none does.")
        if not isinstance(self.sheet or "", str) or not isinstance(self.encoding or "", str):
            raise WorkbenchError("sheet and encoding are names, as in sheet='Reviews' or encoding='cp1250'.")
        if self.task is not None:
            task_named(self.task)
        if not isinstance(self.columns or {}, Mapping) or not set(self.columns or ()) <= set(data.ROLES):
            raise WorkbenchError("columns names the column for text, pair or label, as in {'text': 'Review'}.")
        if not isinstance(self.labels or {}, Mapping):
            raise WorkbenchError("labels maps each of your labels to the model's name or id, as in {'refund': 0}.")
        if not isinstance(self.tokenizer or "", str | os.PathLike):
            raise WorkbenchError("tokenizer is a Hub name or a folder. Save yours with save_pretrained().")
        if not isinstance(self.prefix, str | None):
            raise WorkbenchError('prefix is what is put before every text, as in prefix="summarize: ".')
        if live.is_module(self.model):
            live.bind(self.model, self.example_inputs)
        elif inspect.isfunction(self.model):
            if self.example_inputs is not None:
                raise WorkbenchError("A function returns its example inputs beside its module. Leave these out.")
        elif not isinstance(self.model, str):
            kind = type(self.model).__name__
            raise WorkbenchError(f"The model is a Hub name, a folder, an .onnx file or a torch module, not a {kind}.")
        elif self.example_inputs is not None:
            raise WorkbenchError("example_inputs go with a torch module. A named model is given its data as text.")
        elif not self.model.strip():
            raise WorkbenchError("No model is named. Give a Hub name such as owner/model, or a folder.")
        if self.metric is not None:
            own_metric.check(self.metric)
        for given in (self.data, self.calibration):
            data.check(given, live.is_module(self.model))

    def source(self, session: Session, name: str, weights: bool = True) -> Source:
        """Return the model with this name. An adapter's weights are those of its base, with the adapter merged in."""
        found = self._as_saved(session, name, weights, partial(find_task, model=name, name=self.task))
        return self._merged(session, found) if weights and adapters.is_adapter(found.folder) else found

    def _merged(self, session: Session, adapter: Source) -> Source:
        name = adapters.base_name(adapter)
        try:
            base = self._as_saved(session, name, True, partial(adapters.require_float, name=name))
        except WorkbenchError as error:
            raise adapters.base_is_missing(adapter, name, error) from None
        folder = session.store.folder / "uploads" / "merged" / digest(adapter, base)[:20]
        if not folder.exists():
            session.call("Merging the adapter", partial(adapters.merge, adapter, base, folder), torch=True)
        return self.source(session, str(folder)).model_copy(update={"name": adapter.name})

    def _as_saved(self, session: Session, name: str, weights: bool, check: Callable[[Config], object]) -> Source:
        """A folder is read afresh each time, and the Hub is asked only once. `check` may refuse a download."""
        local = local_source(name, weights)
        if local:
            return local
        key = (name, weights)
        if key not in self._downloaded or not self._downloaded[key].folder.exists():
            download = partial(hub.download, name, check if weights else None)
            try:
                self._downloaded[key] = session.call("Finding the model", download)
            except StageFailed as failure:
                raise WorkbenchError(f"Downloading {name} failed. {failure} Try again.") from None
        return self._downloaded[key]

    def _model(self, session: Session, weights: bool = True) -> tuple[Source, Task]:
        self.check()
        if isinstance(self.model, str):
            model = self.source(session, self.model.strip(), weights)
            if adapters.is_adapter(model.folder):  # its task and its labels are known only once it is merged
                model = self.source(session, model.name)
            if setfit.is_setfit(model.folder) and not self._embedder_alone():
                model = self._with_setfit_head(session, self.source(session, model.name))
        else:
            if live.is_module(self.model):
                model = live.snapshot(self.model, self.example_inputs, session.store.cache)
            else:
                model = session.call("Building the model", partial(live.build, self.model, session.cache), torch=True)
            SNAPSHOTS.add((model.fingerprint, model.folder))
        if self.tokenizer:
            model = model.model_copy(update={"tokenizer": self.source(session, os.fspath(self.tokenizer), False)})
        task = self._task(session, model)
        if not task.reader.reads_data and (self.data is not None or self.calibration is not None):
            raise WorkbenchError(f"{model.name} has no tokenizer and known task to read data with. Leave data out.")
        if self.spaced_prefix and not task.reader.takes_prefix:
            raise WorkbenchError(f"The task {task.name} takes no prefix. Leave it out, or put it into the texts.")
        model = model.model_copy(update={"prefix": self.spaced_prefix})
        return model, task

    @property
    def spaced_prefix(self) -> str:
        """The prefix with one space after it, which is easily left out."""
        prefix = well_formed(self.prefix or "")
        return prefix.strip() and (prefix if prefix[-1].isspace() else f"{prefix} ")

    def _embedder_alone(self) -> bool:
        return bool(self.task) and task_named(self.task) in HEADLESS

    def _with_setfit_head(self, session: Session, model: Source) -> Source:
        """Return a copy of a SetFit model in the workspace, which holds its head as tensors."""
        if not self.trust:
            raise setfit.untrusted(model)
        folder = session.store.folder / "uploads" / f"setfit-{model.fingerprint}"
        if not folder.exists():
            session.call("Reading the SetFit head", partial(setfit.convert, model, folder), torch=True)
        return self.source(session, str(folder)).model_copy(update={"name": model.name})

    def read_options(self, model: Source, task: Task, role: str = "evaluation") -> ReadOptions:
        return ReadOptions(
            task=task,
            names=task.scorer.label_names(saved_config(model.folder)),
            role=role,
            labelled=role == "evaluation",
            columns={key: None if name is None else str(name) for key, name in (self.columns or {}).items()},
            labels={str(theirs): None if ours is None else str(ours) for theirs, ours in (self.labels or {}).items()},
            max_rows=(role == "evaluation" and self.max_rows) or task.reader.most_rows,
            encoding=self.encoding,
            example=live.bind(self.model, self.example_inputs)[0] if task is MODULE_WITH_DATA else None,
            sheet=self.sheet if role == "evaluation" else None,
            header_row=self.header_row if role == "evaluation" else None,
        )

    def replayed(self, given: Data) -> Data:
        """Return the data. A loader that shuffles, or a generator, is made to give the same batches for every run."""
        if not (live.is_module(self.model) and hasattr(given, "__iter__")) or hasattr(given, "__getitem__"):
            return given
        return self._loaders.setdefault(id(given), sources.Loader(given))

    def preview(self, session: Session) -> Preview:
        model, task = self._model(session, weights=False)
        if not task.head.auto_class:
            raise WorkbenchError(f"{model.name} is scored on tensors, so there is no data to show.")
        return sources.preview(session, self.data, self.read_options(model, task))

    def alone(self, task: Task) -> Data:
        """Return the one set of rows that the user gave, or None if there are two sets or the sample is scored."""
        if self.data is None:
            return self.calibration if task is MODULE_WITH_DATA else None  # a module has no sample to score
        return self.data if self.calibration is None or data.is_same(self.data, self.calibration) else None

    def job(self, session: Session) -> Job:
        """Return what a run is made from, with the model found and the data read."""
        return self._job(session, *self._model(session))

    def _job(self, session: Session, model: Source, task: Task) -> Job:
        options = self.read_options(model, task)
        fitting = self.read_options(model, task, "calibration")
        alone = self.alone(task)
        if not task.reader.reads_data:
            rows = sources.keep(session, EXAMPLE, Examples(texts=[]))
            calibration = rows
            notes = []
        else:
            scored = self.replayed(self.data if alone is None else alone)
            found = sources.examples(session, scored, options)
            rows = sources.keep_given(session, scored, found.examples)
            notes = list(found.notes)
            if alone is None:
                given = self.replayed(self.calibration)
                fitted = sources.examples(session, given, fitting)
                calibration = sources.keep_given(session, given, fitted.examples)
                notes += fitted.notes
            elif found.training_split:
                fitted = sources.examples(session, alone, self.training_options(fitting, found.training_split))
                calibration = sources.keep(session, rows.name, fitted.examples, TRAINING)
                notes += [note for note in fitted.notes if note not in notes]
            else:
                calibration = sources.calibration_from(session, rows, task)
        chosen = {name for name in READ_OPTIONS if getattr(self, name) not in (None, {})}
        return Job(
            model=model,
            task=task.name,
            data=rows.model_copy(update={"options": options.model_dump(include=chosen)}),
            calibration=calibration,
            batch_size=self.batch_size,
            length=self.length,
            threads=self.threads or machine.cpu_count(),
            notes=tuple(notes),
            metric=own_metric.identify(self.metric),
        )

    def training_options(self, options: ReadOptions, split: str) -> ReadOptions:
        """Return the options that read the data's training split, which is laid out as the scored one is."""
        return options.model_copy(update={"sheet": split, "header_row": self.header_row})

    def _task(self, session: Session, model: Source) -> Task:
        if model.kind == "checkpoint":
            return find_task(read_config(model.folder), model.name, self.task)
        if live.is_module(self.model) and (self.data is not None or self.calibration is not None):
            return MODULE_WITH_DATA
        return self._task_of_graph(session, model) if model.is_graph else ANY_MODEL

    def _task_of_graph(self, session: Session, model: Source) -> Task:
        """Return the task that was asked for, or else the first that the graph fits, or else the one for any model."""
        if self.task and task_named(self.task) is ANY_MODEL:
            return ANY_MODEL
        if self.task and not saved_config(model.folder):
            raise WorkbenchError(f"The task {self.task} needs the config.json and tokenizer of {model.name} beside it.")
        try:
            config = saved_config(model.folder)
            task = find_task(config, model.name, self.task)
        except WorkbenchError:
            if self.task:
                raise
            return ANY_MODEL
        if task.head.classes and config.get("architectures") and not task.head.recognises(config):
            raise WorkbenchError(f"{model.name} has no head for the task {task.name}. Leave the task out.")

        def choose(tasks: list[Task], asked: bool) -> str:
            from workbench.graph.foreign import signature

            for task in tasks:
                inputs, output = signature(model, task)
                if output == task.head.output and not task.reader.misfits(model, inputs):
                    return task.name
            if not asked:
                return ANY_MODEL.name
            takes = ", ".join(
                f"{name} ({kind}{'' if free else ', fixed size'})" for name, (kind, free) in inputs.items()
            )
            raise WorkbenchError(
                f"{model.name} cannot serve the task {task.name}, which needs a tokenizer beside it, that tokenizer's "
                f"int64 inputs at any size, and the output {task.head.output}. It takes {takes}, and gives {output}."
            )

        # A file is often exported without the head that its config names.
        tasks = [task] if self.task else [task, *HEADLESS]
        try:
            return TASKS[session.call("Reading the graph", partial(choose, tasks, bool(self.task)))]
        except StageFailed:  # a file that cannot be read is left for the run to explain
            return task

    def job_of(self, session: Session, job: Job) -> Job:
        """Return an earlier run's job with its model and rows found again, or raise an error if the model has changed.

        Rows that cannot be found are no error here, since some work needs none.
        """
        metric = own_metric.identify(self.metric)  # a stored run's function is gone
        job = job.model_copy(update={"model": self.model_of(session, job.model), "metric": metric})
        task = TASKS[job.task]
        if not task.reader.reads_data:
            return job
        both = (job.data, job.calibration)
        is_absent = not all(sources.is_at_hand(session, rows, task) for rows in (*both, job.data.undivided()))
        if is_absent or any(map(_is_renamed, both)):
            with suppress(WorkbenchError, StageFailed):  # the bench's present data may be for another model
                return self._as_read_for(job)._with_rows_read_again(session, job)
        return job

    def model_of(self, session: Session, source: Source) -> Source:
        """Return an earlier run's model where it now is, or raise an error if it has changed."""
        if not source.on_disk:  # only a pickle that was made here is ever loaded
            if (source.fingerprint, source.folder) in SNAPSHOTS and source.folder.exists():
                return source
            raise WorkbenchError(f"This run's {source.name} is no longer at hand. Run the recipe on it again.")
        model = self._found_again(session, source, self.model, weights=True)
        tokenizer = source.tokenizer and self._found_again(session, source.tokenizer, self.tokenizer, False)
        return model.model_copy(update={"tokenizer": tokenizer, "prefix": source.prefix})

    def _as_read_for(self, job: Job) -> "Settings":
        """Return settings that read the bench's present data in the way that this job's was read."""
        options = {name: job.data.options.get(name, getattr(self, name)) for name in READ_OPTIONS}
        from_data = job.calibration.part in (DERIVED, SET_ASIDE, TRAINING) or job.calibration.name == SAMPLE
        given = None if job.data.name == SAMPLE else self.data
        calibration = None if from_data and self.data is not None else self.calibration
        return replace(self, data=given, calibration=calibration, **options)

    def _with_rows_read_again(self, session: Session, job: Job) -> Job:
        """Put the job's rows back in the workspace if this data gives them, and return it with the data's names."""
        task = TASKS[job.task]
        if live.is_module(self.model) != (task is MODULE_WITH_DATA):
            return job
        if self.data is None and self.calibration is None and SAMPLE not in (job.data.name, job.calibration.name):
            return job
        self.check()
        present = self._job(session, job.model, task)
        # The rows are divided by a fixed seed, so doing it again for each kind of recipe writes the same files.
        divisions = [kept_apart(session, present, Recipe())]
        if job.data.whole or job.calibration.part == SET_ASIDE:
            divisions.append(kept_apart(session, present, search_rows.FITTED))
        if job.calibration.part == FITTING:
            search_rows.keep_again(session, self, present, job)
            return job
        same = next((x for x in divisions if x.data.undivided().digest == job.data.undivided().digest), None)
        if same is None or not any(map(_is_renamed, (job.data, job.calibration))):
            return job
        if job.calibration.digest not in (x.calibration.digest for x in (present, *divisions)):
            return job
        calibration = job.calibration
        if calibration.name != SAMPLE:
            calibration = calibration.model_copy(update={"name": present.calibration.name})
        rows = job.data.model_copy(update={name: getattr(same.data, name) for name in ("name", "part", "options")})
        notes = (*present.notes, *(note for note in job.notes if note.code != "data"))
        return job.model_copy(update={"data": rows, "calibration": calibration, "notes": notes})

    def _found_again(self, session: Session, source: Source, current: Any, weights: bool) -> Source:
        """Return a source with the same contents: where it was, where the bench's `current` one is, or by its name."""
        path = source.folder / source.file
        if path.exists() and source.fingerprint in (source.folder.name, fingerprint_by_times(source)):
            return source  # a Hub snapshot is named for its commit
        for place in (path, current):
            if isinstance(place, str | os.PathLike) and Path(place).expanduser().exists():
                found = self.source(session, os.fspath(place), weights)
                if found.fingerprint == source.fingerprint:
                    return found.model_copy(update={"name": source.name}) if place is path else found
        if not path.exists():
            found = self.source(session, source.name, weights)
            if found.fingerprint == source.fingerprint:
                return found
        raise WorkbenchError(f"{source.name} has changed since this run was made. Run the recipe again.")


def _is_renamed(rows: Rows) -> bool:
    """Return whether the rows were read from a file that is no longer there under that name."""
    return rows.part is None and rows.name != SAMPLE and not Path(rows.name).expanduser().exists()
