"""Says why another tool's graph serves no task, so that it can be scored only on random inputs."""

from workbench.checkpoints import saved_config
from workbench.core import Source, WorkbenchError
from workbench.graph.foreign import signature
from workbench.tasks import Task, find_task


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
    causes = task.reader.misfits(model, inputs)
    if output != task.head.output:
        causes.append(_of_output(task, output))
    if not causes:
        return ""
    return f"The config.json beside the file is for the task {task.name}, but {', and '.join(causes)}."


def _of_output(task: Task, first: str) -> str:
    wanted = task.head.output
    return f"none of the graph's outputs, of which the first is {first}, has the name or the size of its {wanted}"
