"""All that comes before a target: load, tokenize, prune, and ask the model at other shapes."""

from difflib import get_close_matches
from typing import Any

from workbench.cache import Entry
from workbench.compress.prune import budget
from workbench.doctor import memory
from workbench.errors import WorkbenchError
from workbench.recipe import CHANGE_OUTPUTS, Recipe
from workbench.run import Job, Rows, Source
from workbench.steps import Steps
from workbench.targets import TARGETS
from workbench.targets.base import Order
from workbench.worker import Failed

PRUNE = "compress.prune"


def prepare(steps: Steps, job: Job, recipe: Recipe) -> Order:
    if job.model.kind == "onnx" and (recipe.target != "onnx" or recipe.prune != "none" or recipe.repairs):
        raise WorkbenchError("An .onnx file can be quantized and timed, as ONNX. For more, give its PyTorch model.")
    if reason := TARGETS[recipe.target].unavailable():
        raise WorkbenchError(reason)
    original = describe(steps, job)
    modules = original.result["modules"]
    for path in recipe.keep_float:
        if not any(f"{module}.".startswith(f"{path}.") or path.startswith(f"{module}.product") for module in modules):
            nearest = ", ".join(get_close_matches(path, modules, cutoff=0))
            raise WorkbenchError(f"keep_float names {path!r}, which is no layer of this model. Nearest: {nearest}.")
    timing_length(steps, job, recipe.lengths)
    if TARGETS[recipe.target].pads and not recipe.lengths:
        recipe = recipe.replace(lengths=_usual_lengths(steps, job)).resolved()
    calibration = tokenize(steps, job, job.calibration)
    # A repair that keeps the outputs is left out of all that the export is held against.
    weights = job.model.model_copy(update={"repairs": tuple(name for name in recipe.repairs if name in CHANGE_OUTPUTS)})
    unpruned = None
    if recipe.prune == "magnitude":
        pruned = steps.stage("Pruning", f"{PRUNE}.magnitude:prune", weights, job.task, recipe.sparsity, torch=True)
        weights = _source(weights, pruned)
    elif recipe.prune == "block":
        inputs = (weights, job.task, calibration, recipe.calibration_tokens, recipe.block, recipe.sparsity)
        weights = _source(weights, steps.stage("Pruning", f"{PRUNE}.blocks:prune", *inputs, torch=True))
    elif recipe.prune == "structured":
        weights, recipe, unpruned = _prune_structured(steps, job, weights, recipe, calibration)
    example, calibration = (pinned(steps, recipe, inputs) for inputs in (original, calibration))
    probes = steps.stage("Probing other shapes", "tasks.original:probe", weights, job.task, example, torch=True)
    weights = weights.model_copy(update={"repairs": recipe.repairs})
    return Order(job, recipe, weights, original, example, probes, calibration, unpruned)


def describe(steps: Steps, job: Job) -> Entry:
    steps.title = "Loading the model"
    if finding := memory.too_large(job.model):
        raise Failed(finding.message, "", finding)
    try:
        return steps.stage(steps.title, "tasks.original:describe", job.model, job.task, torch=True)
    except Failed as failure:
        if failure.finding is None and job.model.kind != "module":  # a loader's error seldom names the cause
            findings = steps.call(steps.title, "doctor.files:examine", job.model.folder / job.model.file)
            failure.finding = next((finding for finding in findings if finding.severity == "error"), None)
        raise


def tokenize(steps: Steps, job: Job, rows: Rows) -> Entry:
    if job.task == "module":
        return describe(steps, job)
    return steps.stage("Tokenizing", "tasks.encode:tokenize", job.model, job.task, rows, torch=True)


def pinned(steps: Steps, recipe: Recipe, inputs: Entry, report: bool = False) -> Entry:
    shape = TARGETS[recipe.target].fixed_shape(recipe)
    return steps.stage("Fixing the shape", "tasks.inputs:pin", inputs, *shape, report) if any(shape) else inputs


def timing_length(steps: Steps, job: Job, fixed: tuple[int, ...] = ()) -> int:
    data = tokenize(steps, job, job.data).result
    if (longest := max((job.length or 0, *fixed))) > data["max_length"]:
        raise WorkbenchError(f"length={longest} is more than the model takes. Use at most {data['max_length']}.")
    return job.length or data["typical_length"]


def _usual_lengths(steps: Steps, job: Job) -> tuple[int, ...]:
    """One for the length that is timed, and one that holds the longest text. Vectors fill best at multiples of 8."""
    data = tokenize(steps, job, job.data).result
    if job.task == "module":
        return (data["typical_length"],)
    typical, longest = (min(-(-data[key] // 8) * 8, data["max_length"]) for key in ("typical_length", "longest"))
    return job.length or typical, max(job.length or 0, longest)


def rank_units(steps: Steps, job: Job, model: Source, recipe: Recipe, calibration: Entry) -> tuple[Any, Entry]:
    """What structured pruning is fitted on, and the statistics that serve every sparsity."""
    inputs = (model, job.task, calibration, min(recipe.calibration_tokens, calibration.result["tokens"]))
    return inputs, steps.stage("Ranking heads and neurons", f"{PRUNE}.statistics:gather", *inputs, torch=True)


def _prune_structured(
    steps: Steps, job: Job, model: Source, recipe: Recipe, calibration: Entry
) -> tuple[Source, Recipe, Any]:
    inputs, statistics = rank_units(steps, job, model, recipe, calibration)
    sublayers, weights = statistics.result["sublayers"], statistics.result["weights"]
    if recipe.heads is None or recipe.neurons is None:
        shape = (timing_length(steps, job), job.threads)
        costs = steps.stage("Timing heads and neurons", f"{PRUNE}.costs:measure", statistics, *shape, per_cpu=True)
        units = budget.allocate(sublayers, costs.result["times"], recipe.sparsity * weights)
    else:
        units = budget.from_recipe(sublayers, {"heads": recipe.heads, "neurons": recipe.neurons})
    share = budget.removed(sublayers, units) / weights
    resolved: dict[str, Any] = dict(budget.by_kind(sublayers, units))
    if abs(share - recipe.sparsity) > 0.02:  # given counts, coarse units, or a part that could not be pruned
        resolved["sparsity"] = min(round(share, 2), 0.99)
    pruned = steps.stage("Pruning", f"{PRUNE}.structured:prune", *inputs, statistics, units, torch=True)
    return _source(model, pruned), recipe.model_copy(update=resolved), budget.whole(sublayers)


def _source(model: Source, entry: Entry) -> Source:
    return model.model_copy(update={"folder": entry.folder, "fingerprint": entry.folder.name})
