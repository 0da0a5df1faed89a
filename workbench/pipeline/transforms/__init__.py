"""The transforms of a model's weights. `prune` walks `TRANSFORMS`, and applies those that the recipe asks for."""

from workbench.core import Recipe
from workbench.core.recipe import RULES
from workbench.pipeline.loading import Model
from workbench.pipeline.transforms.base import Transform
from workbench.pipeline.transforms.distilling import Distillation
from workbench.pipeline.transforms.narrowing import Narrowing, Rotation
from workbench.pipeline.transforms.pruning import Blocks, Magnitude, Structured
from workbench.pipeline.transforms.rounding import Compensation
from workbench.workspace import Session

TRANSFORMS: list[Transform] = [
    Structured(),
    Narrowing(),
    Magnitude(),
    Blocks(),
    Distillation(),
    Rotation(),
    Compensation(),
]


def prune(session: Session, model: Model) -> Model:
    """Return the model after every transform that its recipe asks for."""
    wanted = [transform for transform in TRANSFORMS if transform.wanted(model.recipe)]
    for transform in wanted:
        transform.check(model)
    for transform in wanted:
        model = transform.apply(session, model)
    return model


def _refusal(recipe: Recipe) -> str | None:
    names = ["none", *(transform.name for transform in TRANSFORMS if transform.name)]
    choices = " or ".join(map(repr, names))
    return None if recipe.prune in names else f"prune={recipe.prune!r} cannot work. It should be {choices}."


RULES.append(_refusal)
