"""Settles what a run is made from: finds the model, reads the data, and checks the settings."""

import inspect
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from workbench import machine
from workbench.errors import WorkbenchError
from workbench.run import Finding, Job, Preview, Source
from workbench.steps import Steps
from workbench.tasks import TASKS, data, find_task, hub, live, read_config, saved_config, task_name
from workbench.tasks.base import Task
from workbench.tasks.data import Data, Wanted, fetching
from workbench.tasks.examples import Examples
from workbench.worker import Failed

DEFAULT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LIMITS = {"batch_size": 512, "length": 4096, "threads": 256, "max_rows": 100_000}


@dataclass
class Settings:
    model: Any = DEFAULT_MODEL
    """A Hub name, a path, a live module, or a function that gives a module and its example inputs."""
    data: Data = None
    calibration: Data = None
    task: str | None = None
    batch_size: int = 1
    length: int | None = None
    """None is the data's median."""
    threads: int | None = None
    """None is every core."""
    example_inputs: Any = None
    tokenizer: Any = None
    columns: Mapping[str, Any] | None = None
    labels: Mapping[Any, Any] | None = None
    max_rows: int | None = None
    _snapshots: set[str] = field(default_factory=set, repr=False)
    _downloaded: dict[tuple[str, bool], Source] = field(default_factory=dict, repr=False)

    def check(self) -> None:
        for name, limit in LIMITS.items():
            value = getattr(self, name)
            if (value is not None or name == "batch_size") and not (isinstance(value, int) and 1 <= value <= limit):
                raise WorkbenchError(f"{name}={value!r} cannot work. Give a whole number from 1 to {limit}.")
        if self.task is not None:
            task_name(self.task)
        if not isinstance(self.columns or {}, Mapping) or not set(self.columns or ()) <= set(data.ROLES):
            raise WorkbenchError("columns names the column for text, pair or label, as in {'text': 'Review'}.")
        if not isinstance(self.labels or {}, Mapping):
            raise WorkbenchError("labels maps each of your labels to the model's name or id, as in {'refund': 0}.")
        if not isinstance(self.tokenizer or "", str | os.PathLike):
            raise WorkbenchError("tokenizer is a Hub name or a folder. Save yours with save_pretrained().")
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
        data.check(self.data)
        data.check(self.calibration)

    def source(self, steps: Steps, name: str, weights: bool = True) -> Source:
        """A folder is looked at afresh each time; the Hub is asked once."""
        if local := hub.local_source(name):
            return local
        if (key := (name, weights)) not in self._downloaded or not self._downloaded[key].folder.exists():
            try:
                self._downloaded[key] = steps.call("Finding the model", "tasks.hub:download", name, self.task, weights)
            except Failed as failure:
                raise WorkbenchError(f"Downloading {name} failed. {failure} Try again.") from None
        return self._downloaded[key]

    def _model(self, steps: Steps, weights: bool = True) -> tuple[Source, Task]:
        self.check()
        if isinstance(self.model, str):
            model = self.source(steps, self.model.strip(), weights)
        else:
            model = (
                live.snapshot(self.model, self.example_inputs, steps.store.cache)
                if live.is_module(self.model)
                else steps.call("Building the model", "tasks.live:build", self.model, steps.store.cache, torch=True)
            )
            self._snapshots.add(model.fingerprint)
        if self.tokenizer:
            model = model.model_copy(update={"tokenizer": self.source(steps, os.fspath(self.tokenizer), False)})
        task = self._task(steps, model)
        if task.name == "module" and (self.data is not None or self.calibration is not None):
            raise WorkbenchError(f"{model.name} has no tokenizer and known task to read data with. Leave data out.")
        return model, task

    def wanted(self, model: Source, task: str, role: str = "evaluation") -> Wanted:
        return Wanted(
            task=task,
            names=TASKS[task].label_names(read_config(model.folder)),
            role=role,
            labelled=role == "evaluation",
            columns={key: None if name is None else str(name) for key, name in (self.columns or {}).items()},
            labels={str(theirs): str(ours) for theirs, ours in (self.labels or {}).items()},
            max_rows=(role == "evaluation" and self.max_rows) or TASKS[task].most_rows,
        )

    def preview(self, steps: Steps) -> Preview:
        model, task = self._model(steps, weights=False)
        if task.name == "module":
            raise WorkbenchError(f"{model.name} is scored on its example inputs, so there is no data to show.")
        return fetching.preview(steps, self.data, self.wanted(model, task.name))

    def job(self, steps: Steps) -> Job:
        (model, task), notes = self._model(steps), list[Finding]()
        if task.name == "module":
            rows = calibration = steps.store.keep(data.EXAMPLE, Examples(texts=[]))
        else:
            rows, notes = fetching.rows(steps, self.data, self.wanted(model, task.name))
            calibration, more = fetching.rows(steps, self.calibration, self.wanted(model, task.name, "calibration"))
            chosen = {name for name in ("columns", "labels", "max_rows") if getattr(self, name)}
            options = self.wanted(model, task.name).model_dump(include=chosen)
            rows, notes = rows.model_copy(update={"options": options}), notes + more
        return Job(
            model=model,
            task=task.name,
            data=rows,
            calibration=calibration,
            batch_size=self.batch_size,
            length=self.length,
            threads=self.threads or machine.cpu_count(),
            notes=tuple(notes),
        )

    def _task(self, steps: Steps, model: Source) -> Task:
        if model.kind == "checkpoint":
            return find_task(read_config(model.folder), model.name, self.task)
        if (
            model.kind == "onnx"
            and (config := saved_config(model.folder))
            and hub.has_tokenizer(model.tokenizer_folder)
        ):
            with suppress(WorkbenchError, Failed):  # a file that cannot be read is left for the run to explain
                task = find_task(config, model.name, self.task)
                if steps.call(
                    "Reading the graph", "graph.foreign:takes_tokens", model.folder / model.file, task.output
                ):
                    return task
        return TASKS["module"]

    def job_of(self, steps: Steps, job: Job) -> Job:
        """An earlier run's job, if its model is still what it was."""
        if job.model.kind == "module":  # only a pickle that was made here is ever loaded
            if job.model.fingerprint in self._snapshots and job.model.folder.exists():
                return job
            raise WorkbenchError(f"This run's {job.model.name} is no longer at hand. Run the recipe on it again.")
        if (tokenizer := job.model.tokenizer) and not tokenizer.folder.exists():  # the run was made elsewhere
            model = job.model.model_copy(update={"tokenizer": self.source(steps, tokenizer.name, weights=False)})
            job = job.model_copy(update={"model": model})
        path = job.model.folder / job.model.file
        if job.model.folder.name == job.model.fingerprint and job.model.folder.exists():
            return job  # a Hub snapshot, named for its commit
        model = self.source(steps, str(path) if path.exists() else job.model.name)
        if model.fingerprint != job.model.fingerprint:
            raise WorkbenchError(f"{job.model.name} has changed since this run was made. Run the recipe again.")
        return job.model_copy(update={"model": model.model_copy(update={"tokenizer": job.model.tokenizer})})
