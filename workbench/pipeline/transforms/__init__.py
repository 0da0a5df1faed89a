"""The transforms of a model's weights, in the order in which they are applied."""

from workbench.core import Recipe
from workbench.core.recipe import RULES
from workbench.pipeline.transforms.base import Transform
from workbench.pipeline.transforms.distilling import Distillation
from workbench.pipeline.transforms.merging import PatchMerging
from workbench.pipeline.transforms.narrowing import Narrowing, Rotation
from workbench.pipeline.transforms.pruning import Blocks, Magnitude, Structured
from workbench.pipeline.transforms.rounding import Compensation

TRANSFORMS: list[Transform] = [
    Structured(),
    Narrowing(),
    Magnitude(),
    Blocks(),
    Distillation(),
    Rotation(),
    Compensation(),
    PatchMerging(),
]


def _refusal(recipe: Recipe) -> str | None:
    names = ["none", *(transform.name for transform in TRANSFORMS if transform.name)]
    choices = " or ".join(map(repr, names))
    return None if recipe.prune in names else f"prune={recipe.prune!r} cannot work. It should be {choices}."


RULES.append(_refusal)
