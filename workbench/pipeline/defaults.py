"""Fills in those of a recipe's automatic choices that depend on the kind of model."""

from workbench.core import Recipe, Source
from workbench.generation import cache
from workbench.tasks import Task


def with_defaults(recipe: Recipe, model: Source, task: Task) -> Recipe:
    """Return the recipe as an expert would complete it for this model."""
    chosen: dict[str, object] = {}
    writes = task.head.writes_text and not model.is_graph
    if recipe.rounding == "auto":
        chosen["rounding"] = "compensated" if writes and recipe.quantize == "int4-weights" else "nearest"
    if recipe.sparsity is None:
        chosen["sparsity"] = safe_sparsity(task, recipe.prune)
    return cache.with_default(recipe.model_copy(update=chosen), model, task)


def safe_sparsity(task: Task, prune: str) -> float:
    """Return a sparsity that models of this task survive. A kind of pruning that was not measured gets the least."""
    return task.safe_sparsity.get(prune, min(task.safe_sparsity.values()))
