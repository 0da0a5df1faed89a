"""Settles what a run is made from: finds the model, reads the data, and checks the settings."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from workbench import machine
from workbench.errors import WorkbenchError
from workbench.run import Finding, Job, Source
from workbench.steps import Steps
from workbench.tasks import TASKS, data, find_task, hub, live, read_config, saved_config
from workbench.tasks.base import Task
from workbench.tasks.data import Data
from workbench.tasks.examples import Examples
from workbench.worker import Failed

DEFAULT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LIMITS = {"batch_size": 512, "length": 4096, "threads": 256}


@dataclass
class Settings:
    model: Any = DEFAULT_MODEL
    """A Hub name, a path, or a live module."""
    data: Data = None
    calibration: Data = None
    task: str | None = None
    batch_size: int = 1
    length: int | None = None
    """None is the data's median."""
    threads: int | None = None
    """None is every core."""
    example_inputs: Any = None
    _snapshots: set[str] = field(default_factory=set, repr=False)
    _downloaded: dict[str, Source] = field(default_factory=dict, repr=False)

    def check(self) -> None:
        for name, limit in LIMITS.items():
            value = getattr(self, name)
            if (value is not None or name == "batch_size") and not (isinstance(value, int) and 1 <= value <= limit):
                raise WorkbenchError(f"{name}={value!r} cannot work. Give a whole number from 1 to {limit}.")
        if self.task is not None and self.task not in TASKS:
            raise WorkbenchError(f"There is no task {self.task!r}. Choose from {', '.join(TASKS)}.")
        if live.is_module(self.model):
            live.bind(self.model, self.example_inputs)
        elif not isinstance(self.model, str):
            kind = type(self.model).__name__
            raise WorkbenchError(f"The model is a Hub name, a folder, an .onnx file or a torch module, not a {kind}.")
        elif self.example_inputs is not None:
            raise WorkbenchError("example_inputs go with a torch module. A named model is given its data as text.")
        elif not self.model.strip():
            raise WorkbenchError("No model is named. Give a Hub name such as owner/model, or a folder.")
        data.check(self.data)
        data.check(self.calibration)

    def source(self, steps: Steps, name: str) -> Source:
        """A folder is looked at afresh each time; the Hub is asked once."""
        if local := hub.local_source(name):
            return local
        if name not in self._downloaded or not self._downloaded[name].folder.exists():
            try:
                self._downloaded[name] = steps.call("Downloading the model", "tasks.hub:download", name, self.task)
            except Failed as failure:
                raise WorkbenchError(f"Downloading {name} failed. {failure} Try again.") from None
        return self._downloaded[name]

    def job(self, steps: Steps) -> Job:
        self.check()
        if live.is_module(self.model):
            model = live.snapshot(self.model, self.example_inputs, steps.store.cache)
            self._snapshots.add(model.fingerprint)
        else:
            model = self.source(steps, self.model.strip())
        task, notes = self._task(steps, model), list[Finding]()
        if task.name == "module":
            if self.data is not None or self.calibration is not None:
                raise WorkbenchError(f"{model.name} has no tokenizer and known task to read data with. Leave data out.")
            rows = calibration = steps.store.keep(data.EXAMPLE, Examples(texts=[]))
        else:
            examples, notes = data.read(self.data, "evaluation", task.label_names(read_config(model.folder)))
            rows = steps.store.keep(data.name_of(self.data), examples)
            examples, more_notes = data.read(self.calibration, "calibration", None)
            calibration, notes = steps.store.keep(data.name_of(self.calibration), examples), notes + more_notes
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
        if model.kind == "onnx" and (config := saved_config(model.folder)) and hub.has_tokenizer(model.folder):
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
        path = job.model.folder / job.model.file
        if job.model.folder.name == job.model.fingerprint and job.model.folder.exists():
            return job  # a Hub snapshot, named for its commit
        model = self.source(steps, str(path) if path.exists() else job.model.name)
        if model.fingerprint != job.model.fingerprint:
            raise WorkbenchError(f"{job.model.name} has changed since this run was made. Run the recipe again.")
        return job.model_copy(update={"model": model})
