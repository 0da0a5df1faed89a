"""Compensated rounding. It leaves the float model as it is, and prepares the integers that quantization will store."""

from pathlib import Path

import numpy as np

from workbench.core import Recipe
from workbench.engine import Output, stage
from workbench.pipeline.transforms.base import Fitting, Given, Need, Transform, Transformed
from workbench.workspace import Session

MORE_TEXT = 3
"""Rounding reads so many times `calibration_tokens`, since it fits every weight and not only those that stay."""
GRADIENT_TOKENS = 1500
FRAGILE = 2.5
MOST_FRAGILE = 0.1
"""A layer gets 8 bits if it does so many times the average harm for its size, up to this share of the weights."""


class Rounded(Output):
    """Its folder has each layer's 4-bit integers and scales."""

    layers: dict[str, tuple[int, float]]
    """Each layer's number of weights and the harm that rounding it does, with the most harm for each weight first."""
    head: tuple[str, ...]
    """A language model's last layer. It always gets 8 bits: its errors reach the answer, and it is the word
    table too."""

    def in_8_bits(self, share: float, least_harm: float = 0) -> tuple[str, ...]:
        """Return the layers that gain most from 8 bits, up to a share of the weights."""
        sizes, harms = np.array(list(self.layers.values())).T  # each (layers,)
        fits = sizes.cumsum() <= share * sizes.sum()
        least_harm_per_weight = least_harm * harms.sum() / sizes.sum()
        is_fragile = harms / sizes >= least_harm_per_weight
        chosen = [name for name, is_chosen in zip(self.layers, fits & is_fragile, strict=True) if is_chosen]
        return (*self.head, *chosen)


class Compensation(Transform):
    about = "Makes up for each rounding error."
    needs = (Need.CALIBRATION,)

    def wanted(self, recipe: Recipe) -> bool:
        return recipe.rounding == "compensated"

    def apply(self, session: Session, given: Given) -> Transformed:
        rounded = rounded_weights(session, given)
        recipe = given.recipe
        if recipe.keep_8bit is None:
            recipe = recipe.replace(keep_8bit=rounded.in_8_bits(MOST_FRAGILE, FRAGILE))
        return Transformed(rounded=rounded, recipe=recipe)


def rounded_weights(session: Session, given: Given) -> Rounded:
    return round_weights(session, given.fitting(MORE_TEXT * given.recipe.calibration_tokens))


@stage("Rounding with compensation", torch=True)
def round_weights(out: Path, fitting: Fitting) -> Rounded:
    from workbench.models.loading import shared
    from workbench.models.structure import matrix
    from workbench.prune import grams, ranking
    from workbench.quantize.compensation import compensated

    module = shared(fitting.source, fitting.task)
    inputs = fitting.inputs()
    sizes: dict[str, int] = {}
    harms: dict[str, float] = {}
    names = {layer: name for name, layer in module.model.named_modules()}
    importance = grams.output_importance(module, inputs.head(GRADIENT_TOKENS))
    for sums in grams.by_block(module, inputs, out, changing=False):
        for layer, (gram, _, count) in sums.items():
            name = names[layer]
            hessian = ranking.damp(gram / count).numpy()  # (inputs, inputs)
            result = compensated(matrix(layer).numpy(), hessian)
            np.savez(out / f"{name}.npz", levels=result.integers, scales=result.scales)
            sizes[name] = result.integers.size
            harms[name] = float(result.output_errors @ importance[layer].numpy())

    most_fragile_first = sorted(sizes, key=lambda name: harms[name] / sizes[name], reverse=True)
    layers = {name: (sizes[name], harms[name]) for name in most_fragile_first}
    head = module.model.get_output_embeddings() if hasattr(module.model, "get_output_embeddings") else None
    return Rounded(layers=layers, head=(names[head],) if head in names else ())
