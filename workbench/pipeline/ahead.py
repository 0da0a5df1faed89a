"""What is worth doing before the user asks: a first comparison, and the stages that the next run is likely to need."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from workbench.core import Job, Recipe
from workbench.models.hub import weights_at_hand
from workbench.pipeline import run_recipe, stored
from workbench.pipeline.defaults import with_defaults
from workbench.pipeline.exporting import calibrate, verified_export
from workbench.pipeline.loading import Model, load
from workbench.pipeline.measuring import original_answers
from workbench.pipeline.rows import kept_apart
from workbench.pipeline.settings import DEFAULT_MODEL, Settings
from workbench.pipeline.timing import measure_here
from workbench.pipeline.transforming import supply
from workbench.pipeline.transforms.base import Need
from workbench.pipeline.transforms.pruning import rank_units
from workbench.tasks import TASKS
from workbench.workspace import Run, Session, Store

INT8 = Recipe(quantize="int8-dynamic")
STATIC = Recipe(quantize="int8-static")
PRUNED = Recipe(quantize="int8-dynamic", prune="structured")
UNPRUNED_COMPARISON = (INT8, Recipe(), Recipe(quantize="int4-weights"))
PRUNED_COMPARISON = tuple(PRUNED.replace(sparsity=sparsity) for sparsity in (0.3, 0.5, 0.7))
COMPARISON = UNPRUNED_COMPARISON + PRUNED_COMPARISON
"""The runs of the default model that the panels open on."""


class Step(NamedTuple):
    title: str
    work: Callable[[Session], object]
    is_part_of: Callable[[Recipe], bool] = lambda recipe: False
    """Whether a run of this recipe would have to do the same work."""
    changes_runs: bool = False


def plan(settings: Settings, store: Store) -> list[Step]:
    """Return the steps for this workspace. Only the opening comparison may download a model."""
    runs = store.runs()
    steps = []
    elsewhere = [run for run in runs if run.ok and run.timed_elsewhere and not run.untrusted]
    elsewhere = [run for run in elsewhere if weights_at_hand(run.job.model.name)]
    if elsewhere:
        steps.append(Step("Timing the runs on this machine", partial(_time, settings, elsewhere), changes_runs=True))

    missing = [] if store.deleted() else _missing_from_comparison(settings, runs)
    if not (missing or weights_at_hand(settings.model)):
        return steps

    def comparing(recipes: tuple[Recipe, ...]) -> list[Step]:
        wanted = [recipe for recipe in recipes if recipe in missing]
        return [Step(f"Making {x.label}", partial(_run, settings, x), x.__eq__, changes_runs=True) for x in wanted]

    return [
        *steps,
        Step("Preparing the export", partial(prepare_export, settings), lambda recipe: recipe.target == "onnx"),
        *comparing(UNPRUNED_COMPARISON),
        Step("Preparing the original's answers", partial(prepare_answers, settings), lambda recipe: True),
        Step("Preparing dynamic INT8", partial(prepare_calibration, settings, INT8), _quantizes_like(INT8)),
        Step("Preparing static INT8", partial(prepare_calibration, settings, STATIC), _quantizes_like(STATIC)),
        Step("Preparing to prune", partial(prepare_ranking, settings), lambda recipe: recipe.prune == PRUNED.prune),
        *comparing(PRUNED_COMPARISON),
    ]


def _missing_from_comparison(settings: Settings, runs: list[Run]) -> list[Recipe]:
    """Return what the opening comparison still lacks. It is over once the user has made a choice of their own."""
    is_untouched = settings.model == DEFAULT_MODEL and settings.data is None and settings.calibration is None
    if not is_untouched:
        return []
    missing = [recipe for recipe in COMPARISON if not stored.find(runs, settings, recipe)]
    has_other_runs = len(runs) > len(COMPARISON) - len(missing)
    return [] if has_other_runs else missing


def prepare_export(settings: Settings, session: Session) -> None:
    verified_export(session, _loaded(settings, session, INT8))


def prepare_answers(settings: Settings, session: Session) -> None:
    model = _loaded(settings, session, INT8)
    if not model.job.model.is_graph:
        original_answers(session, model)


def prepare_calibration(settings: Settings, recipe: Recipe, session: Session) -> None:
    calibrate(session, *verified_export(session, _loaded(settings, session, recipe)))


def prepare_ranking(settings: Settings, session: Session) -> None:
    """Rank the heads and neurons, unless the model is of a kind that people quantize and seldom prune."""
    model = _loaded(settings, session, INT8)
    head = model.task.head
    if not (model.job.model.is_graph or model.original.convolutional or head.writes_text or head.has_parts):
        given = supply(session, _loaded(settings, session, PRUNED), Need.CALIBRATION)
        rank_units(session, given.fitting())


def _loaded(settings: Settings, session: Session, recipe: Recipe) -> Model:
    job = settings.job(session)
    recipe = with_defaults(recipe, job.model, TASKS[job.task])
    return load(session, kept_apart(session, job, recipe), recipe.resolved())


def _quantizes_like(prepared: Recipe) -> Callable[[Recipe], bool]:
    return lambda recipe: recipe.quantize == prepared.quantize and not recipe.changes_model


def _run(settings: Settings, recipe: Recipe, session: Session) -> None:
    run_recipe(session, settings.job(session), recipe)


def _time(settings: Settings, runs: list[Run], session: Session) -> None:
    jobs: list[Job] = [settings.job_of(session, run.job) for run in runs]
    measure_here(session, jobs, runs)
