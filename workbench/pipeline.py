"""The stages in order: model + data + recipe -> load -> prune -> export -> verify -> quantize -> measure -> run."""

import time
import traceback
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from workbench import analysis, machine
from workbench.cache import digest
from workbench.doctor import failures, outcomes
from workbench.errors import WorkbenchError
from workbench.measure.size import by_part
from workbench.preparing import pinned, timing_length, tokenize
from workbench.recipe import Recipe
from workbench.repairing import Export
from workbench.run import Job, Run, Size
from workbench.steps import TORCH_STAGES, Steps
from workbench.targets import TARGETS
from workbench.worker import Failed


def run_id(job: Job, recipe: Recipe) -> str:
    return digest(job, recipe.resolved(), machine.software(), machine.hardware())[:12]


def stored(steps: Steps, job: Job, recipe: Recipe) -> Run | None:
    """The finished run of this very job and recipe, if there is one."""
    run = steps.store.get(run_id(job, recipe))
    return run if run and run.ok and not run.untrusted else None


def execute(steps: Steps, job: Job, recipe: Recipe, **fields: Any) -> Run:
    """Make a run and store it. A stage that fails gives a run too."""
    start, steps.findings = time.perf_counter(), []
    fields["recipe"] = recipe.resolved()
    files: list[Path] = []
    try:
        files = _stages(steps, job, fields)
    except Failed as failure:
        steps.findings.append(failures.explain(failure, steps.title))
        fields |= {"stage": steps.title, "traceback": failure.trace}
    except OSError as error:
        steps.findings.append(failures.explain(Failed(str(error), ""), steps.title))
        fields |= {"stage": steps.title, "traceback": traceback.format_exc()}
    return record(steps, job, recipe, fields | {"seconds": time.perf_counter() - start}, files)


def record(steps: Steps, job: Job, recipe: Recipe, fields: dict[str, Any], files: list[Path]) -> Run:
    run = _draft(job, recipe, fields)
    findings = {str(finding): finding for finding in (*job.notes, *steps.findings, *outcomes.review(run, recipe))}
    run = run.model_copy(update={"findings": tuple(findings.values())})
    steps.listener("Saving the run", None)
    try:
        return steps.store.add(run, files)
    except OSError as error:
        raise WorkbenchError(
            f"The run could not be stored: {error}. Free some space in {steps.store.folder}."
        ) from None


def _draft(job: Job, recipe: Recipe, fields: dict[str, Any]) -> Run:
    environment = machine.software() | machine.hardware()
    return Run(id=run_id(job, recipe), created=datetime.now(UTC), job=job, environment=environment, **fields)


def _stages(steps: Steps, job: Job, fields: dict[str, Any]) -> list[Path]:
    """Fills `fields` as results come, so that a run that fails late keeps what was measured."""
    steps.torch.preload(TORCH_STAGES)
    steps.light.close()  # it may hold pandas, from reading the data
    export = Export(steps, job, fields["recipe"])
    try:
        order, exported, fields["verification"] = export.verified()
    except Failed:
        steps.findings += [
            finding.model_copy(update={"severity": "info", "repairs": ()}) for finding, _ in export.cured
        ]
        raise
    finally:
        fields["recipe"] = export.recipe
    steps.findings += export.repaired()
    recipe, fields["unpruned"] = order.recipe, order.unpruned
    target = TARGETS[recipe.target]
    data = pinned(steps, recipe, tokenize(steps, job, job.data), report=True)
    answers = steps.stage("Scoring the original", "tasks.original:answer", job.model, job.task, data, torch=True)
    built = target.compress(steps, order, exported)

    files = [built.folder / name for name in built.result["files"]]
    dense_zeros = recipe.prune in ("magnitude", "block") and "weights" not in built.result
    packed = steps.stage("Compressing", "measure.size:compressed", built) if dense_zeros else None
    fields["operators"], fields["weights"] = built.result["operators"], built.result.get("weights", ())
    fields["size"] = Size(
        parts=by_part(built.result["layers"], sum(path.stat().st_size for path in files)),
        original_parts=order.original.result["parts"],
        compressed_bytes=packed.result["bytes"] if packed else None,
    )

    where = {"torch": target.needs_torch, "per_cpu": True}
    inputs = (target.name, built, order.probes, job.task, order.original, job.data, data, answers)
    scored = steps.stage("Scoring", "measure.quality:score", *inputs, job.batch_size, job.threads, **where)
    fields |= {name: scored.result[name] for name in ("quality", "changes")}
    steps.light.close()

    shape = (job.batch_size, timing_length(steps, job), job.threads)
    timing = (target.name, built, job.model, job.task, order.example, *shape)
    fields["latency"] = steps.stage("Timing", "measure.latency:measure", *timing, torch=True, per_cpu=True).result

    run = _draft(job, recipe, fields)
    steps.findings += outcomes.batch_dependent(run, scored.result["company"])
    if outcomes.loses_quality(run):
        layers = []
        with suppress(Failed):  # the loss is reported all the same
            layers = analysis.layers(steps, job, recipe) if recipe.prune == "none" else []
        steps.findings.append(outcomes.quality_drop(run, layers))
    if outcomes.is_slow(run):
        times = steps.stage("Profiling", "measure.profile:profile", target.name, built, order.example, *shape, **where)
        steps.findings.append(outcomes.not_faster(run, times.result["operators"], machine.has_int8_instructions()))
    views = [built.folder / name for name in (target.outline, target.listing) if name]
    extras = [*views, *scored.folder.glob("*.npz"), *(order.original.folder / "files").iterdir()]
    return files + extras
