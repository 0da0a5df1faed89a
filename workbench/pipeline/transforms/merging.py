"""Merging a picture's similar patches, as a transform."""

from pathlib import Path

import numpy as np

from workbench.checkpoints import Config, saved_config
from workbench.core import Job, Recipe, Source, WorkbenchError
from workbench.engine import Output, stage
from workbench.pipeline.transforms.base import Given, Transform, Transformed
from workbench.tasks import Task
from workbench.workspace import Session

FAMILIES = ("vit", "deit")


def obstacle(config: Config, task: Task) -> str | None:
    """Return why a model with this config cannot merge patches, or None if it can."""
    if config.get("model_type") not in FAMILIES:
        return "Patches are merged only in a ViT or DeiT checkpoint."
    if task.head.also_gives:
        return "This model also gives a vector for each patch, which merging would take away."
    return None


def even_share(config: Config) -> int:
    """Return how many patches each layer can merge before the last layer has none left."""
    patches_along_sides = np.broadcast_to(config.get("image_size", 224), 2) // config.get("patch_size", 16)
    return max(1, int(patches_along_sides.prod()) // config.get("num_hidden_layers", 12))


class PatchMerging(Transform):
    about = "Joins a picture's most similar patches."

    def wanted(self, recipe: Recipe) -> bool:
        return recipe.merge_patches > 0

    def check(self, job: Job, task: Task, recipe: Recipe) -> None:
        reason = obstacle(saved_config(job.model.folder), task)
        if reason:
            raise WorkbenchError(f"{reason} Leave merge_patches out.")

    def apply(self, session: Session, given: Given) -> Transformed:
        return Transformed(weights=merge_patches(session, given.weights, given.task, given.recipe.merge_patches))


@stage("Merging patches", torch=True)
def merge_patches(out: Path, source: Source, task: Task, count: int) -> Output:
    from workbench.models import patch_merging
    from workbench.models.loading import load, save

    module = load(source, task)
    patch_merging.install(module.model, count)
    save(module, out, {})
    return Output()
