"""The tasks. Only this folder knows of tokenizers and labels."""

from workbench.errors import WorkbenchError
from workbench.tasks.answering import Answering
from workbench.tasks.base import Task
from workbench.tasks.classification import Classification
from workbench.tasks.config import Config, read_config, saved_config
from workbench.tasks.entities import Entities
from workbench.tasks.language import FillMask, NextToken
from workbench.tasks.outputs import Encoder, Outputs
from workbench.tasks.ranking import Embeddings, Regression

__all__ = ["TASKS", "find_task", "read_config", "saved_config", "task_name"]

TASKS: dict[str, Task] = {
    task.name: task()
    for task in (Classification, Regression, Answering, Entities, Embeddings, FillMask, NextToken, Encoder, Outputs)
}


def task_name(name: object) -> str:
    plain = str(name).strip().lower().replace("_", "-").replace(" ", "-")
    for task in TASKS.values():
        if plain in (task.name, *task.aliases):
            return task.name
    raise WorkbenchError(f"There is no task {name!r}. Choose from {', '.join(TASKS)}.")


def find_task(config: Config, model: str, name: str | None) -> Task:
    """The named task, or else the one that the checkpoint was made for."""
    kind = ", ".join(config.get("architectures") or [f"{config.get('model_type', 'nameless')} model"])
    if config.get("quantization_config"):
        raise WorkbenchError(f"{model} is already quantized, for another runtime. Give its float checkpoint.")
    name = name and task_name(name)
    if name == Classification.name and TASKS[Regression.name].can_score(config):
        name = Regression.name
    reads_text = "vocab_size" in config and not config.get("is_encoder_decoder") and "conv_dim" not in config
    for task in TASKS.values() if reads_text else ():
        if (task.name == name if name else task.recognises(config)) and task.can_score(config):
            return task
    if reads_text and name:
        raise WorkbenchError(f"{model} is a {kind}, whose config does not suit the task {name}. Leave the task out.")
    raise WorkbenchError(
        f"{model} is a {kind}, a kind that has no task here. The tasks, for text encoders and decoders, are "
        f"{', '.join(list(TASKS)[:-1])}. Any other model can be given in Python, as a module with example_inputs."
    )
