"""The recipes that a search may try. Nothing here predicts what one will lose."""

from dataclasses import dataclass

from workbench.checkpoints import saved_config
from workbench.core import Recipe
from workbench.pipeline import cascading
from workbench.pipeline.loading import Model
from workbench.pipeline.transforms import merging, narrowing

SPARSITIES = tuple(step / 20 for step in range(1, 19))
SHARES_IN_4_BITS = tuple(step / 14 for step in range(1, 15))
MIN_WIDTH = 128
WIDTH_STEP = 32
FEWEST_FOR_CASCADE = 2_000_000
"""A model with fewer weights in its blocks is hardly slower than the cascade's small model."""


@dataclass(frozen=True, kw_only=True)
class Levers:
    """What can be done to a model."""

    block_weights: int
    convolutional: bool = False
    has_word_table: bool = True
    """Whether it has one that its last layer does not share."""
    can_prune: bool = True
    writes: bool = False
    """Whether it answers token by token, so that its speed also depends on the bytes of its weights."""
    can_train: bool = True
    can_cascade: bool = False
    width: int = 0
    """Its hidden width, if it can be narrowed."""
    most_merged: int = 0
    """The most patches that each layer can merge, if it can merge any."""

    @classmethod
    def of(cls, model: Model) -> "Levers":
        job = model.job
        config = saved_config(job.model.folder)
        parts = model.original.parts
        block_weights = (parts.get("attention", 0) + parts.get("feed-forward", 0)) // 4
        convolutional = model.original.convolutional
        reads_pictures = model.task.reader.folder == "pictures"
        narrows = job.model.kind == "checkpoint" and not narrowing.obstacle(config, model.task)
        width = narrowing.hidden_width(config) if narrows else 0
        return cls(
            block_weights=block_weights,
            convolutional=convolutional,
            has_word_table=not (model.task.head.is_tied(config) or reads_pictures or convolutional),
            can_prune=not (job.model.is_graph or convolutional or model.task.head.has_parts),
            writes=model.task.head.writes_answers,
            can_train=model.task.inputs.unit == "tokens",
            can_cascade=block_weights >= FEWEST_FOR_CASCADE and not (job.metric or cascading.obstacle_of(model)),
            width=width if width >= MIN_WIDTH else 0,
            most_merged=0 if job.model.is_graph or merging.obstacle(config, model.task) else merging.even_share(config),
        )

    @property
    def int8(self) -> Recipe:
        return Recipe(quantize="int8-static" if self.convolutional else "int8-dynamic")


def quantizations(levers: Levers, objective: str) -> list[Recipe]:
    """Return the ways to quantize, from the boldest to plain INT8."""
    if levers.convolutional:
        return [levers.int8]
    table = "int4" if levers.has_word_table else "auto"
    if objective == "latency":
        boldest = [Recipe(quantize="int8-static", embeddings=table)]
    else:
        tables = ("int2", "auto") if levers.has_word_table else ("auto",)
        boldest = [Recipe(quantize="int4-weights", embeddings=each) for each in tables]
    return list(dict.fromkeys([*boldest, levers.int8.replace(embeddings=table), levers.int8]))


def for_writing() -> list[Recipe]:
    """Return the precisions of which any may write fastest, by the model and the processor."""
    return [Recipe(quantize=kind) for kind in ("int8-dynamic", "int4-weights")]


def fallbacks(levers: Levers, objective: str, worst_layers: list[str]) -> list[Recipe]:
    """Return ever more careful recipes, for a model that plain INT8 harms."""
    int8 = levers.int8
    recipes = [int8.replace(calibration_method="percentile")] if levers.convolutional else []
    recipes += [int8.replace(keep_float=worst_layers[:count]) for count in (1, 3, 9) if count < len(worst_layers)]
    if objective == "latency" and not levers.convolutional:
        recipes.append(Recipe(quantize="int4-weights", embeddings="int8"))
    return [*recipes, Recipe(quantize="fp16")]


def pruned(base: Recipe) -> list[Recipe]:
    """Return the recipe at ever higher sparsities."""
    return [base.replace(prune="structured", sparsity=sparsity) for sparsity in SPARSITIES]


def merged(base: Recipe, levers: Levers) -> list[Recipe]:
    """Return the recipe with ever more patches merged."""
    return [base.replace(merge_patches=count) for count in range(1, levers.most_merged + 1)]


def smaller_than(passing: Recipe, levers: Levers) -> list[Recipe]:
    """Return ever smaller shapes than one that passes, which training may bring within the budget."""
    sparser = [recipe for recipe in pruned(passing) if recipe.share_removed > passing.share_removed + 0.07]
    widths = [levers.width * quarters // 4 // WIDTH_STEP * WIDTH_STEP for quarters in (3, 2, 1) if levers.width]
    # In a narrow model, smoothing costs more time than it saves error.
    narrower = [passing.replace(width=width, smooth=False) for width in widths]
    return sparser[:1] + narrower if narrower else sparser[:4:2]
