"""Settles what a run is made from: finds the model, reads the data, and checks the settings."""

from dataclasses import dataclass, field

from workbench import machine
from workbench.errors import WorkbenchError
from workbench.run import Job, Source
from workbench.steps import Steps
from workbench.tasks import TASKS, data, find_task, hub, read_config
from workbench.tasks.data import Data
from workbench.worker import Failed

DEFAULT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LIMITS = {"batch_size": 512, "length": 4096, "threads": 256}


@dataclass
class Settings:
    model: str = DEFAULT_MODEL
    data: Data = None
    calibration: Data = None
    task: str | None = None
    batch_size: int = 1
    length: int | None = None
    """None is the data's median."""
    threads: int | None = None
    """None is every core."""
    _downloaded: dict[str, Source] = field(default_factory=dict, repr=False)

    def check(self) -> None:
        for name, limit in LIMITS.items():
            value = getattr(self, name)
            if (value is not None or name == "batch_size") and not (isinstance(value, int) and 1 <= value <= limit):
                raise WorkbenchError(f"{name}={value!r} cannot work. Give a whole number from 1 to {limit}.")
        if self.task is not None and self.task not in TASKS:
            raise WorkbenchError(f"There is no task {self.task!r}. Choose from {', '.join(TASKS)}.")
        if not self.model.strip():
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
        model = self.source(steps, self.model.strip())
        config = read_config(model.folder)
        task = find_task(config, self.model, self.task)
        examples, notes = data.read(self.data, "evaluation", task.label_names(config))
        calibration, more_notes = data.read(self.calibration, "calibration", None)
        return Job(
            model=model,
            task=task.name,
            data=steps.store.keep(data.name_of(self.data), examples),
            calibration=steps.store.keep(data.name_of(self.calibration), calibration),
            batch_size=self.batch_size,
            length=self.length,
            threads=self.threads or machine.cpu_count(),
            notes=(*notes, *more_notes),
        )

    def job_of(self, steps: Steps, job: Job) -> Job:
        """An earlier run's job, if its model is still what it was."""
        if job.model.folder.name == job.model.fingerprint and job.model.folder.exists():
            return job  # a Hub snapshot, named for its commit
        model = self.source(steps, str(job.model.folder) if job.model.folder.exists() else job.model.name)
        if model.fingerprint != job.model.fingerprint:
            raise WorkbenchError(f"{job.model.name} has changed since this run was made. Run the recipe again.")
        return job.model_copy(update={"model": model})
