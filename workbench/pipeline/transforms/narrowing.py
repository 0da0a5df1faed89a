"""Narrowing the hidden width, as a transform."""

from pathlib import Path

from workbench.checkpoints import Config, saved_config
from workbench.core import Job, Recipe, WorkbenchError
from workbench.engine import Output, stage
from workbench.pipeline.transforms.base import Fitting, Given, Need, Transform, Transformed
from workbench.tasks import Task
from workbench.workspace import Session

ENCODERS = (
    "bert", "camembert", "distilbert", "electra", "megatron-bert", "modernbert", "mpnet", "roberta",
    "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl",
)  # fmt: skip
MOST_TOKENS = 24_000
"""Directions are chosen from two small matrices for each sub-layer, which more text than this hardly changes."""
MOMENTS = "moments.pt"


def hidden_width(config: Config) -> int:
    return config.get("hidden_size") or config.get("dim") or 0


def obstacle(config: Config, task: Task) -> str | None:
    """Return why a model with this config cannot be narrowed, or None if it can."""
    if not config:
        return "Narrowing needs a checkpoint, given by its name or its folder."
    kind = config.get("model_type")
    if kind not in ENCODERS:
        return f"Narrowing works on encoders like BERT, and not on a {kind} model."
    if task.head.is_tied(config):
        return "This model cannot be narrowed, because its last layer shares its word table."
    if config.get("embedding_size") not in (None, hidden_width(config)):
        return "This model cannot be narrowed, because its word table has a width of its own."
    return None


class Narrowing(Transform):
    about = "Carries each token in fewer numbers."
    needs = (Need.CALIBRATION,)

    def wanted(self, recipe: Recipe) -> bool:
        return recipe.width is not None

    def check(self, job: Job, task: Task, recipe: Recipe) -> None:
        config = saved_config(job.model.folder)
        width = recipe.width or 0
        reason = obstacle(config, task)
        if reason:
            raise WorkbenchError(f"{reason} Leave the width out.")
        if width > hidden_width(config):
            raise WorkbenchError(f"width={width} is more than the model has. Give at most {hidden_width(config)}.")

    def apply(self, session: Session, given: Given) -> Transformed:
        fitting = given.fitting(min(given.recipe.calibration_tokens, MOST_TOKENS))
        narrowed = narrow(session, fitting, watch_stream(session, fitting), given.recipe.width or 0)
        return Transformed(weights=narrowed, widths=narrowed.after, unpruned={"widths": narrowed.before})


@stage("Ranking the hidden directions", torch=True)
def watch_stream(out: Path, fitting: Fitting) -> Output:
    """Measure the states and the gradients along the residual stream. One measurement serves every width."""
    from workbench.models.loading import shared
    from workbench.prune.stream_moments import measure

    moments = measure(shared(fitting.source, fitting.task), fitting.inputs())
    moments.save(out / MOMENTS)
    return Output()


class Narrowed(Output):
    """The width of each segment of the residual stream, before and after."""

    before: tuple[int, ...]
    after: tuple[int, ...]


@stage("Narrowing", torch=True)
def narrow(out: Path, fitting: Fitting, watched: Output, width: int) -> Narrowed:
    from workbench.models.loading import load, save
    from workbench.prune import narrow_model
    from workbench.prune.stream_moments import StreamMoments

    module = load(fitting.source, fitting.task)
    moments = StreamMoments.load(watched.folder / MOMENTS)
    widths = narrow_model.narrow(module, fitting.inputs(), moments, width)
    save(module, out, {})
    return Narrowed(before=moments.widths, after=tuple(widths))


class Rotation(Transform):
    """Readies a narrowed model for quantization. It comes last, since training goes faster in the ranked directions."""

    needs = (Need.CALIBRATION,)

    def wanted(self, recipe: Recipe) -> bool:
        return recipe.width is not None and recipe.prune in ("none", "structured")  # a rotation would fill zeros in

    def apply(self, session: Session, given: Given) -> Transformed:
        return Transformed(weights=rotate(session, given.fitting()))


@stage("Spreading the outliers", torch=True)
def rotate(out: Path, fitting: Fitting) -> Output:
    from workbench.models.loading import load, save
    from workbench.prune.narrow_model import spread_outliers

    module = load(fitting.source, fitting.task)
    spread_outliers(module, fitting.inputs())
    save(module, out, {})
    return Output()
