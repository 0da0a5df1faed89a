"""Says why another tool's graph serves no task, so that it can be scored only on random inputs."""

from workbench.core import Source, WorkbenchError
from workbench.graph.foreign import signature
from workbench.tasks import Task, find_task, saved_config
from workbench.tasks.config import has_tokenizer
from workbench.tasks.pictures import PIXELS, PROCESSOR
from workbench.tasks.text import TextTask
from workbench.tasks.tokens import TOKENIZED

Signature = dict[str, tuple[str, bool]]
"""Each input's type, and whether all its axes are open."""


def why_no_task(model: Source) -> str:
    """Return the cause in a sentence, or nothing if the graph does fit the task of its config."""
    config = saved_config(model.folder)
    if not config:
        return "No config.json lies beside the file, so its task is not known."
    try:
        task = find_task(config, "The model of the config.json beside the file", None)
        inputs, output = signature(model, task)
    except WorkbenchError as error:
        return str(error)
    if task.fits_graph(model, inputs, output):
        return ""
    causes = _of_text(model, inputs) if isinstance(task, TextTask) else _of_pictures(model, inputs)
    if output != task.output:
        causes.append(_of_output(task, output))
    return f"The config.json beside the file is for the task {task.name}, but {', and '.join(causes)}."


def _of_text(model: Source, inputs: Signature) -> list[str]:
    causes = [] if has_tokenizer(model.tokenizer_folder) else ["no tokenizer lies beside it"]
    for name, (kind, is_open) in inputs.items():
        if name not in TOKENIZED:
            causes.append(f"the graph takes {name}, which a tokenizer does not give")
        elif kind != "int64":
            causes.append(f"the graph takes {name} as {kind}, where a tokenizer gives int64")
        elif not is_open:
            causes.append(f"the graph takes {name} at one fixed size")
    return causes


def _of_pictures(model: Source, inputs: Signature) -> list[str]:
    causes = [] if (model.tokenizer_folder / PROCESSOR).exists() else [f"no {PROCESSOR} lies beside it"]
    if list(inputs) != [PIXELS]:
        causes.append(f"the graph takes {', '.join(inputs)}, where an image processor gives {PIXELS}")
    return causes


def _of_output(task: Task, first: str) -> str:
    return f"none of the graph's outputs, of which the first is {first}, has the name or the size of its {task.output}"
