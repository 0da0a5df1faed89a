"""Answers one typed text with the original and with a run. Its worker stays up, so both stay loaded."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from workbench.run import Job
from workbench.targets import TARGETS
from workbench.tasks import TASKS, read_config
from workbench.tasks.encode import encode
from workbench.tasks.examples import Examples
from workbench.tasks.model import load


@lru_cache(maxsize=1)
def _original(folder: Path, fingerprint: str, task: str) -> Any:
    return load(folder, task, attention=None).run


@lru_cache(maxsize=1)
def _export(target: str, folder: Path, threads: int) -> Any:
    return TARGETS[target].load(folder, threads)


def predict(job: Job, target: str, folder: Path, text: str, pair: str | None) -> dict[str, dict[str, float]]:
    tokens, _ = encode(job.model.folder, job.task, Examples(texts=[text], pairs=[pair] if pair else None))
    runners = {
        "original": _original(job.model.folder, job.model.fingerprint, job.task),
        "run": _export(target, folder, job.threads),
    }
    config = read_config(job.model.folder)
    return {name: TASKS[job.task].describe(run(tokens.batch([0]))[0], config) for name, run in runners.items()}
