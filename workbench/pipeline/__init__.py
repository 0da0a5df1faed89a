"""A recipe goes in and a run comes out. `stages` is the whole way, and each call in it leads to one stage."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from importlib import import_module

from workbench.core import Job, Recipe, StageFailed, Trial
from workbench.core.examples import SUFFIX
from workbench.doctor import messages, outcomes
from workbench.engine import WORKERS, digest, machine
from workbench.engine.code import added_code
from workbench.pipeline import cascading
from workbench.pipeline.defaults import with_defaults
from workbench.pipeline.exporting import after_repair, export, quantize, verify
from workbench.pipeline.generating import verify_cache
from workbench.pipeline.loading import load
from workbench.pipeline.measuring import explain_shortfalls, measure_quality, measure_size
from workbench.pipeline.parts import measure_parts, verify_decoder
from workbench.pipeline.rows import kept_apart
from workbench.pipeline.timing import measure_latency
from workbench.pipeline.transforming import transform
from workbench.pipeline.transforms import TRANSFORMS
from workbench.targets import TARGETS
from workbench.tasks import TASKS
from workbench.workspace import Run, Session


def stages(session: Session, run: Run) -> Iterator[Run]:
    """Load, transform, export, verify, quantize and measure. Yield the run each time that more of it is known."""
    model = load(session, run.job, run.recipe)
    cascading.require_possible(model)
    model = transform(session, model)
    while True:
        yield model.noted_on(run)
        try:
            exported = export(session, model)
            verified = verify(session, model, exported)
            break
        except StageFailed as failure:
            model = after_repair(model, failure)  # which raises the failure again if no repair cures it
    run = verified.noted_on(model.noted_on(run, verified=True))
    yield run
    run = verify_cache(session, model, exported, run)
    run = verify_decoder(session, model, exported, run)

    built = quantize(session, model, exported)
    built, run = cascading.add_cascade(session, model, built, run)
    run = measure_size(session, model, built, run)
    yield run
    run = measure_latency(session, model, built, run)
    run = measure_parts(session, model, exported, built, run)
    yield run
    run = measure_quality(session, model, built, run)
    yield run
    yield explain_shortfalls(session, model, built, run)


def run_recipe(session: Session, job: Job, recipe: Recipe, trials: tuple[Trial, ...] = ()) -> Run:
    """Return the stored run of this job and recipe, or else make one. A stage that fails gives a run too."""
    recipe = with_defaults(recipe, job.model, TASKS[job.task])
    job = kept_apart(session, job, recipe)
    run = new_run(job, recipe, trials)
    held = session.store.get(run.id)
    while held and held.untrusted:  # a run from an archive is never replaced
        run = run.replace(id=digest(run.id)[:12])
        held = session.store.get(run.id)
    for stored in session.store.runs():
        usable = stored.ok and not (stored.untrusted or stored.lacks_weights or stored.lacks_rows or stored.mended)
        if usable and (stored.id == run.id or (not trials and _same(stored, run))):
            return _with_present_names(session, stored, job)
    start = time.perf_counter()
    try:
        for known in stages(session, run):
            run = known
            session.on_result(run)
    except StageFailed as failure:
        run = run.with_findings(messages.explain(failure)).replace(stage=failure.stage, traceback=failure.trace)
    session.listener("Saving the run", None)
    return session.store.add(run.replace(seconds=time.perf_counter() - start), run.sources if run.ok else ())


def new_run(job: Job, recipe: Recipe, trials: tuple[Trial, ...] = ()) -> Run:
    """Return a run with nothing measured yet. Its id is made of all that its results depend on."""
    environment = machine.software() | machine.hardware()
    task = TASKS[job.task]
    transforms = [each for each in TRANSFORMS if each.wanted(recipe)]
    added = added_code(task.reader, task.head, task.scorer, TARGETS[recipe.target], *transforms)
    if added:
        environment["added code"] = added
    return Run(
        id=digest(job, recipe.resolved(), environment)[:12],
        created=datetime.now(UTC),
        job=job,
        recipe=recipe.resolved(),
        findings=(*job.notes, *outcomes.unused_options(recipe)),
        trials=trials,
        environment=environment,
    )


def _same(stored: Run, asked: Run) -> bool:
    """Return whether a stored run is the one asked for, though its recipe now has the automatic choices filled in."""
    jobs = [digest(run.job.model_copy(update={"notes": ()})) for run in (stored, asked)]
    return (stored.recipe, stored.environment) == (asked.recipe, asked.environment) and jobs[0] == jobs[1]


def _with_present_names(session: Session, stored: Run, asked: Job) -> Run:
    """Return the stored run with the names by which its model and data now go. Their content is the same."""
    job = stored.job.model_copy(update={"model": asked.model})
    findings = stored.findings
    pairs = [(job.data, asked.data), (job.calibration, asked.calibration)]
    # A search's rows, or rows that are given back as the workspace's own file, keep the names that they had.
    from_user = all(old.part == new.part and not new.name.endswith(SUFFIX) for old, new in pairs)
    if from_user and any(old.name != new.name for old, new in pairs):
        findings = (*asked.notes, *(finding for finding in findings if finding not in job.notes))
        job = job.model_copy(update={"data": asked.data, "calibration": asked.calibration, "notes": asked.notes})
    return stored if job == stored.job else session.store.update(stored.replace(job=job, findings=findings))


def warm_up(torch: bool) -> None:
    """Start the workers on their slow imports. The caller holds them."""
    WORKERS.light.prepare()
    if torch:
        WORKERS.torch.prepare()


def _import_torch() -> None:
    for name in (
        "workbench.measure.original",
        "transformers.modeling_layers",
        "transformers.models.auto.modeling_auto",
    ):
        import_module(name)


WORKERS.light.imports = partial(import_module, "workbench.targets.onnx.writing")
WORKERS.torch.imports = _import_torch
