"""The stages in order: model + data + recipe -> load -> prune -> export -> verify -> quantize -> measure -> run."""

import time
import traceback
from datetime import UTC, datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from workbench import doctor, machine
from workbench.cache import Entry, digest
from workbench.compress.prune import budget
from workbench.errors import WorkbenchError
from workbench.measure.size import by_part
from workbench.recipe import Recipe
from workbench.run import Job, Rows, Run, Size, Source
from workbench.steps import TORCH_STAGES, Steps
from workbench.targets import TARGETS
from workbench.targets.base import Order
from workbench.worker import Failed

PRUNE = "compress.prune"


def run_id(job: Job, recipe: Recipe) -> str:
    return digest(job, recipe.resolved(), machine.software(), machine.hardware())[:12]


def stored(steps: Steps, job: Job, recipe: Recipe) -> Run | None:
    """The finished run of this very job and recipe, if there is one."""
    run = steps.store.get(run_id(job, recipe))
    return run if run and run.ok else None


def execute(steps: Steps, job: Job, recipe: Recipe, **fields: Any) -> Run:
    """Make a run and store it. A stage that fails gives a run too."""
    start, steps.findings = time.perf_counter(), []
    fields["recipe"] = recipe.resolved()
    files: list[Path] = []
    try:
        files = _stages(steps, job, fields)
    except Failed as failure:
        steps.findings.append(doctor.explain(failure, steps.title))
        fields |= {"stage": steps.title, "traceback": failure.trace}
    except OSError as error:
        steps.findings.append(doctor.explain(Failed(str(error), ""), steps.title))
        fields |= {"stage": steps.title, "traceback": traceback.format_exc()}
    return record(steps, job, recipe, fields | {"seconds": time.perf_counter() - start}, files)


def record(steps: Steps, job: Job, recipe: Recipe, fields: dict[str, Any], files: list[Path]) -> Run:
    run = Run(
        id=run_id(job, recipe),
        created=datetime.now(UTC),
        job=job,
        environment=machine.software() | machine.hardware(),
        **fields,
    )
    findings = dict.fromkeys([*job.notes, *steps.findings, *doctor.review(run, recipe)])
    run = run.model_copy(update={"findings": tuple(findings)})
    steps.listener("Saving the run", None)
    try:
        return steps.store.add(run, files)
    except OSError as error:
        raise WorkbenchError(
            f"The run could not be stored: {error}. Free some space in {steps.store.folder}."
        ) from None


def _stages(steps: Steps, job: Job, fields: dict[str, Any]) -> list[Path]:
    """Fills `fields` as results come, so that a run that fails late keeps what was measured."""
    steps.torch.preload(TORCH_STAGES)
    order = prepare(steps, job, fields["recipe"])
    recipe = order.recipe
    fields |= {"recipe": recipe, "unpruned": order.unpruned}
    target = TARGETS[recipe.target]
    data = tokenize(steps, job, job.data)
    answers = steps.stage("Scoring the original", "tasks.original:answer", job.model, job.task, data, torch=True)
    built, fields["verification"] = target.build(steps, order)

    files = [built.folder / name for name in built.result["files"]]
    packed = steps.stage("Compressing", "measure.size:compressed", built) if recipe.prune == "magnitude" else None
    original_parts = order.original.result["parts"]
    fields["size"] = Size(
        parts=by_part(built.result["layers"], sum(path.stat().st_size for path in files)),
        original_parts=original_parts,
        compressed_bytes=packed.result["bytes"] if packed else None,
    )

    inputs = (target.name, built, order.probes, job.task, order.original, job.data, data, answers)
    scored = steps.stage("Scoring", "measure.quality:score", *inputs, job.batch_size, job.threads, per_cpu=True)
    fields |= scored.result
    steps.light.close()

    shape = (job.batch_size, timing_length(steps, job), job.threads)
    timing = (target.name, built, job.model, job.task, order.original, *shape)
    fields["latency"] = steps.stage("Timing", "measure.latency:measure", *timing, torch=True, per_cpu=True).result
    extras = [built.folder / target.outline, *scored.folder.glob("*.npz"), *(order.original.folder / "files").iterdir()]
    return files + extras


def prepare(steps: Steps, job: Job, recipe: Recipe) -> Order:
    """All that comes before the target: load, tokenize and prune."""
    original = describe(steps, job)
    for path in set(recipe.keep_float) - set(modules := original.result["modules"]):
        nearest = ", ".join(get_close_matches(path, modules, cutoff=0))
        raise WorkbenchError(f"keep_float names {path!r}, which is no layer of this model. Nearest: {nearest}.")
    timing_length(steps, job)
    calibration = tokenize(steps, job, job.calibration)
    weights, unpruned = job.model, None
    if recipe.prune == "magnitude":
        pruned = steps.stage("Pruning", f"{PRUNE}.magnitude:prune", job.model, job.task, recipe.sparsity, torch=True)
        weights = _source(job, pruned)
    elif recipe.prune == "structured":
        weights, recipe, unpruned = _prune_structured(steps, job, recipe, calibration)
    probes = steps.stage("Probing other shapes", "tasks.original:probe", weights, job.task, original, torch=True)
    return Order(job, recipe, weights, original, probes, calibration, unpruned)


def describe(steps: Steps, job: Job) -> Entry:
    try:
        return steps.stage("Loading the model", "tasks.original:describe", job.model, job.task, torch=True)
    except Failed as failure:
        if failure.finding is None:  # a loader's error seldom names the cause; the files do
            findings = steps.call(steps.title, "doctor.files:examine", job.model.folder)
            failure.finding = next((finding for finding in findings if finding.severity == "error"), None)
        raise


def tokenize(steps: Steps, job: Job, rows: Rows) -> Entry:
    return steps.stage("Tokenizing", "tasks.encode:tokenize", job.model, job.task, rows, torch=True)


def timing_length(steps: Steps, job: Job) -> int:
    data = tokenize(steps, job, job.data).result
    if job.length and job.length > data["max_length"]:
        raise WorkbenchError(f"length={job.length} is more than the model takes. Use at most {data['max_length']}.")
    return job.length or data["typical_length"]


def _prune_structured(steps: Steps, job: Job, recipe: Recipe, calibration: Entry) -> tuple[Source, Recipe, Any]:
    inputs = (job.model, job.task, calibration, min(recipe.calibration_tokens, calibration.result["tokens"]))
    statistics = steps.stage("Ranking heads and neurons", f"{PRUNE}.statistics:gather", *inputs, torch=True)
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
    return _source(job, pruned), recipe.model_copy(update=resolved), budget.whole(sublayers)


def _source(job: Job, entry: Entry) -> Source:
    return Source(name=job.model.name, folder=entry.folder, fingerprint=entry.folder.name)
