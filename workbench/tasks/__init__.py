"""The tasks. Only this folder knows of tokenizers and labels."""

from workbench.core import WorkbenchError
from workbench.tasks.answering import Answering
from workbench.tasks.base import ModelFiles, Task
from workbench.tasks.classification import Classification
from workbench.tasks.config import POOLING, Config, read_config, saved_config
from workbench.tasks.embeddings import Embeddings, PooledRegression, SetFitClassification
from workbench.tasks.entities import Entities
from workbench.tasks.inputs import MASK, Axes, Batch, Encoded, FixedShape, Inputs, Runner, shape_of, shape_text
from workbench.tasks.language import FillMask, NextToken
from workbench.tasks.module_data import ModuleWithData
from workbench.tasks.outputs import AnyModel, Encoder
from workbench.tasks.pictures import ImageClassification, ImageEmbeddings
from workbench.tasks.ranking import Regression

TASKS: dict[str, Task] = {
    task.name: task()
    for task in (
        SetFitClassification,
        Classification,
        PooledRegression,
        Regression,
        Answering,
        Entities,
        Embeddings,
        FillMask,
        NextToken,
        Encoder,
        ImageClassification,
        ImageEmbeddings,
        AnyModel,
        ModuleWithData,
    )
}
ANY_MODEL = TASKS[AnyModel.name]
"""The task of a model that no other task knows."""


MODULE_WITH_DATA = TASKS[ModuleWithData.name]


def task_name(name: object) -> str:
    plain = str(name).strip().lower().replace("_", "-").replace(" ", "-")
    for task in TASKS.values():
        if plain in (task.name, *task.aliases):
            return task.name
    raise WorkbenchError(f"There is no task {name!r}. Choose from {', '.join(TASKS)}.")


def find_task(config: Config, model: str, name: str | None) -> Task:
    """Return the named task, or else the one that the checkpoint was made for."""
    kind = ", ".join(config.get("architectures") or [f"{config.get('model_type', 'nameless')} model"])
    if config.get("quantization_config"):
        raise WorkbenchError(f"{model} is already quantized, for another runtime. Give its float checkpoint.")
    name = name and task_name(name)
    if name == Classification.name and TASKS[Regression.name].can_score(config):
        name = Regression.name
    if name in (Classification.name, Regression.name) and TASKS[PooledRegression.name].can_score(config):
        name = PooledRegression.name
    if name == Classification.name and TASKS[SetFitClassification.name].can_score(config):
        name = SetFitClassification.name
    possible = [task for task in TASKS.values() if task.takes(config)]
    for task in possible:
        if (task.name == name if name else task.recognises(config)) and task.can_score(config):
            if not name:
                _require_steps_followed(config, model, task)
            return task
    if possible and name:
        raise WorkbenchError(f"{model} is a {kind}, whose config does not suit the task {name}. Leave the task out.")
    raise WorkbenchError(
        f"{model} is a {kind}, a kind that has no task here. The tasks, "
        "for models that answer in one forward pass, are "
        f"{', '.join(x for x in TASKS if TASKS[x].auto_class)}. "
        "Any other model can be given in Python, as a module with example_inputs."
    )


def _require_steps_followed(config: Config, model: str, task: Task) -> None:
    """Refuse a sentence-transformers folder whose further steps, such as a sparse encoder's, the task would skip."""
    further = [step["kind"] for step in config.get(POOLING, ())[1:]]
    if further and not task.follows_steps():
        raise WorkbenchError(
            f"{model} has the step {further[0]} after its transformer, which is not applied here. Give it as a module "
            f"with example_inputs, or name the task {task.name} to export the transformer alone."
        )
