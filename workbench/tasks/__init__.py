"""The tasks. Only this folder knows of tokenizers and labels."""

import json
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.tasks.base import Config, Task
from workbench.tasks.classification import Classification
from workbench.tasks.outputs import Encoder, Outputs

TASKS: dict[str, Task] = {task.name: task for task in (Classification(), Encoder(), Outputs())}


def read_config(folder: Path) -> Config:
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise WorkbenchError(
            f"{folder} has no readable config.json ({error}). Give a folder written by save_pretrained()."
        ) from None


def saved_config(folder: Path) -> Config:
    """Empty for a module or a graph that came without one."""
    return read_config(folder) if (folder / "config.json").exists() else {}


def find_task(config: Config, model: str, name: str | None) -> Task:
    """The named task, or else the one that the checkpoint was made for."""
    for task in TASKS.values():
        if (task.name == name if name else task.recognises(config)) and task.can_score(config):
            return task
    kind = ", ".join(config.get("architectures") or ["model of no stated architecture"])
    raise WorkbenchError(
        f"{model} is a {kind}, and neither a bare encoder nor a classifier that picks one of two or more labels. "
        "Choose a model fine-tuned for text classification."
    )
