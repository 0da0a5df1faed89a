"""Fills in those of a recipe's automatic choices that depend on the kind of model."""

from workbench.core import Recipe, Source
from workbench.targets.onnx import cache_obstacle
from workbench.tasks import Task, saved_config


def with_defaults(recipe: Recipe, model: Source, task: Task) -> Recipe:
    """Return the recipe as an expert would complete it for this model."""
    chosen: dict[str, object] = {}
    writes = task.writes_text and not model.is_graph
    if recipe.kv_cache is None:
        any_shape = recipe.target == "onnx" and not recipe.lengths and not recipe.fixed_batch
        chosen["kv_cache"] = writes and any_shape and not cache_obstacle(saved_config(model.folder), task.name)
    if recipe.rounding == "auto":
        chosen["rounding"] = "compensated" if writes and recipe.quantize == "int4-weights" else "nearest"
    if recipe.sparsity is None:
        chosen["sparsity"] = safe_sparsity(task, recipe.prune)
    return recipe.model_copy(update=chosen)


def safe_sparsity(task: Task, prune: str) -> float:
    """Return a sparsity that models of this task survive. A kind of pruning that was not measured gets the least."""
    return task.safe_sparsity.get(prune, min(task.safe_sparsity.values()))
