"""Mends a traced file with as few of the original's layers as keep it within a budget, and measures it as a run."""

import json
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from workbench.core import Finding, Mending, StageFailed, TraceRecord, WorkbenchError, card, track
from workbench.core.files import checksum
from workbench.debugger import remedies
from workbench.debugger.remedies import Prospect, Step
from workbench.engine import Output, digest, stage
from workbench.pipeline import exporting, new_run, run_recipe
from workbench.pipeline.measuring import measure_quality, measure_size, scores_of
from workbench.pipeline.timing import measure_latency
from workbench.pipeline.tracing import (
    NAMES,
    Both,
    Compared,
    Request,
    Subject,
    Traced,
    layers_of,
    links_of,
    record_of,
    score_and_compare,
)
from workbench.targets import Written
from workbench.workspace import Run, Session


class Prospects(Output):
    layers: list[Prospect]
    file_bytes: int


def mend(session: Session, request: Request, traced: Traced, max_drop: float) -> Run:
    start = time.perf_counter()
    trace = record_of(request, traced)
    if not trace.layers:
        raise WorkbenchError("This file does not run, so there are no layers to restore. Run its original instead.")
    if traced.model.task.head.has_parts and not request.run:
        raise WorkbenchError("A model of several graphs is mended through its recipe. Trace its run, and not its file.")
    prospects = weigh(session, traced.both, traced.compared)
    steps = remedies.steps_in_order(trace, prospects.layers, prospects.file_bytes)

    def candidate(count: int) -> Subject:
        return restore(session, traced.both, traced.compared, *_layers_of(steps[:count]))

    def is_enough(count: int) -> bool:
        session.listener(f"Trying {count} of {len(steps)} changes", None)
        try:
            _verified(session, traced, candidate(count))
            return remedies.is_within(scores_of(session, traced.model, candidate(count)).quality, max_drop)
        except StageFailed as failure:
            if failure.finding and failure.finding.code in ("output-mismatch", "shape-frozen", "non-finite"):
                return False
            raise

    count = remedies.fewest(sum(step.is_needed for step in steps), len(steps), is_enough)
    if request.run and (request.run.generation or request.run.parts) and not request.run.recipe.removes_weights:
        return _by_recipe(session, request, trace, steps[:count])
    in_float, afresh = ([trace.layers[index].name for index in indices] for indices in _layers_of(steps[:count]))
    subject = request.subject
    mending = Mending(
        file=subject.name if request.run else Path(subject.name).name,
        checksum=checksum(subject.folder / subject.file) if subject.is_graph else "",
        in_float=tuple(in_float),
        rounded_afresh=tuple(afresh),
    )
    run = _measured(session, request, traced, candidate(count), mending, max_drop)
    return session.store.add(run.replace(seconds=time.perf_counter() - start), run.sources if run.ok else ())


def _layers_of(steps: list[Step]) -> tuple[list[int], list[int]]:
    """Return the layers that these steps leave in float, and those that they leave quantized afresh."""
    in_float = {step.layer for step in steps if step.in_float}
    return sorted(in_float), sorted({step.layer for step in steps} - in_float)


def _verified(session: Session, traced: Traced, mended: Subject) -> exporting.Verified | None:
    """Hold a float file to the standard of any export. A quantized one is not expected to match."""
    if traced.both.subject.scheme:
        return None
    model = traced.model
    return verify(session, mended, exporting.cases_for(session, model), model.job.threads)


def _by_recipe(session: Session, request: Request, trace: TraceRecord, steps: list[Step]) -> Run:
    """Mend a run with a key-value cache or several parts through its recipe, since the traced graph lacks those."""
    assert request.run
    recipe = request.run.recipe
    in_float, afresh = ([trace.layers[index].module for index in indices] for indices in _layers_of(steps))
    if recipe.quantize == "int4-weights":
        recipe = recipe.replace(keep_8bit=(*(recipe.keep_8bit or ()), *filter(None, afresh)))
    else:
        in_float += afresh
    return run_recipe(session, request.job, recipe.replace(keep_float=(*recipe.keep_float, *filter(None, in_float))))


def _measured(
    session: Session, request: Request, traced: Traced, mended: Subject, mending: Mending, max_drop: float
) -> Run:
    """Return the run of a mended file. It is traced again, and fails if that finds a layer that is still wrong."""
    model = traced.model
    again = record_of(request, score_and_compare(session, model, replace(traced.both, subject=mended)))
    run = new_run(model.job, model.recipe)
    run = run.replace(id=digest(run.id, mended, max_drop)[:12], mended=mending)
    errors = [x for x in again.findings if x.severity == "error" and x.code != "quality-drop"]
    if errors:
        fix = "Mending did not cure this. Run the original here, which exports it afresh."
        return run.with_findings(*(x.model_copy(update={"fix": fix}) for x in errors)).replace(stage="Mending")

    verified = _verified(session, traced, mended)
    run = verified.noted_on(run) if verified else run
    chosen = "They were chosen on the rows that it is scored on, so score it on others too."
    run = run.with_findings(Finding.info("mended", card.mending_text(mending), chosen), *mended.notes)
    built = ship(session, mended)
    run = measure_size(session, model, built, run)
    run = measure_latency(session, model, built, run)
    run = measure_quality(session, model, built, run)
    if run.quality and run.quality.drop > max_drop:
        message = f"The mended file still loses {run.quality.loss}, with every layer restored that could be."
        run = run.with_findings(Finding.warning("budget-missed", message, "Run the original here instead."))
    return run


@stage("Weighing the remedies", per_cpu=True)
def weigh(out: Path, both: Both, compared: Compared) -> Prospects:
    """Quantize afresh every layer that is quantized now, and measure the error that each then adds."""
    from workbench.debugger.distance import Ruler
    from workbench.debugger.flow import Flow
    from workbench.debugger.formats import weight_bits
    from workbench.graph import files, foreign

    subject, original = both.flows()
    sizes = []
    quantized = []
    for index, (_, ours, theirs) in enumerate(layers_of(subject, original, compared)):
        weights = [value.const_value for value in theirs.own_weights()]
        sizes.append(sum(weight.nbytes for weight in weights))
        if any(len(weight.shape) > 1 for weight in weights) and weight_bits(ours.own_nodes()) <= 8:
            quantized.append(index)

    errors = {}
    with tempfile.TemporaryDirectory(dir=out, ignore_cleanup_errors=True) as scratch:
        _write_restored(Path(scratch), both, compared, [], quantized)
        layers = layers_of(Flow(foreign.load(Path(scratch, files.MODEL)), Path(scratch), 1), original, compared)
        expected = {layer.pair: layer.pair.expected for layer in layers}
        for index in track(quantized):
            pair, ours, _ = layers[index]
            errors[index] = 100 * Ruler.of(ours.batch).error(ours(expected), pair.expected)
    prospects = [Prospect(afresh=errors.get(index), float_bytes=size) for index, size in enumerate(sizes)]
    return Prospects(
        layers=prospects, file_bytes=sum(x.const_value.nbytes for x in subject.graph.initializers.values())
    )


@stage("Restoring layers")
def restore(out: Path, both: Both, compared: Compared, in_float: list[int], afresh: list[int]) -> Subject:
    _write_restored(out, both, compared, in_float, afresh)
    return both.subject


def _write_restored(out: Path, both: Both, compared: Compared, in_float: list[int], afresh: list[int]) -> None:
    from workbench.debugger.grafting import graft
    from workbench.graph import files, foreign

    model = foreign.load(both.subject.folder / files.MODEL)
    graft(model, both.flows()[1], links_of(compared), in_float, afresh)
    files.save_apart(model, out)
    (out / NAMES).write_text(json.dumps({x.name: x.name for node in model.graph for x in node.outputs}))


@stage("Verifying")
def verify(out: Path, mended: Subject, cases: Output, threads: int) -> exporting.Verified:
    from workbench.measure import verification
    from workbench.targets.onnx import Onnx

    run = Onnx().load(mended.folder, threads)
    result = verification.verify(run, verification.each_case(cases.folder / verification.CASES))
    return exporting.Verified(verification=result, findings=cases.findings)


@stage("Writing the file")
def ship(out: Path, mended: Subject) -> Written:
    from onnx_ir.passes.common import IdentityEliminationPass

    from workbench.graph import files, foreign
    from workbench.targets.onnx.writing import oldest_runtime

    model = foreign.load(mended.folder / files.MODEL)
    IdentityEliminationPass()(model)
    return Written(
        operators=Counter(node.op_type for node in model.graph.all_nodes()),
        layers=files.bytes_by_layer(model.graph),
        oldest_runtime=oldest_runtime(model),
        files=tuple(files.save(model, out)),
    )
