"""Reads a trace's measurements: which layers are suspects, the verdict in one sentence, and the findings."""

from collections.abc import Sequence

from workbench.core import Finding, Quality, TracedLayer
from workbench.debugger.distance import NOISE
from workbench.doctor.messages import recognise
from workbench.measure.verification import TOLERANCE
from workbench.tasks import Task

CLEAR_LOSS = 3
"""A file is in error if it loses so many times what 8 bits may cost, which for accuracy is one point."""
SHARE = 0.05
"""The least share of the harm that makes a suspect of a layer whose error is no fault in itself."""
FINE = 5.0
"""Good rounding to 8 bits adds less than this percentage of error, so there is nothing to mend below it."""
CAUSES = {"weights": "the weights", "activations": "the activation scales", "export": "the export"}
MEND = "Mend it with the Mend button, with trace.mend(), or with `workbench trace FILE --original MODEL --out FOLDER`."


def loses_clearly(quality: Quality | None, task: Task) -> bool:
    """Return whether the loss is large, and chance does not explain it."""
    return (
        quality is not None and quality.interval[0] > 0 and quality.drop > CLEAR_LOSS * task.scorer.tolerated(quality)
    )


def _loses(quality: Quality | None, task: Task) -> bool:
    surely = quality is not None and quality.interval[0] > task.scorer.tolerated(quality)
    return surely or loses_clearly(quality, task)


def suspects_among(
    layers: Sequence[TracedLayer], error: float, is_quantized: bool, quality: Quality | None, task: Task
) -> list[TracedLayer]:
    """Return the layers at fault, worst first: those that are faulty, and those that do much of a model's real harm."""
    total = sum(layer.harm**2 for layer in layers)  # errors add as squares
    is_wrong = _loses(quality, task) if is_quantized else error > 100 * TOLERANCE
    suspects = []
    for layer in layers:
        # Where restoring a layer does damage, its tensors mean something else in the two models.
        matters = layer.harm > 100 * 10 * NOISE and layer.won_back > -error
        stands_out = layer.harm**2 > SHARE * total and (layer.added > FINE or not is_quantized)
        if matters and (layer.is_faulty or (is_wrong and stands_out)):
            suspects.append(layer)
    return sorted(suspects, key=lambda layer: -layer.harm)


def with_runtime_suspect(
    suspects: Sequence[TracedLayer], nodes: tuple[str, ...], error: float, fails: bool
) -> list[TracedLayer]:
    """Put the nodes that the runtime gets wrong first, unless they lie in a layer that is a suspect already."""
    if suspects and any(layer.cause == "export" and set(nodes) & set(layer.nodes) for layer in suspects):
        return list(suspects)
    why = "ONNX Runtime fails on it" if fails else "ONNX Runtime's graph optimizations change its result"
    harm = min(error, 100) if fails else error
    figures = {"built_up": harm, "added": harm, "won_back": 0.0, "harm": harm, "from_weights": 0.0}
    subgraph = TracedLayer(
        name=f"the subgraph that gives {nodes[-1]}", module=None, kind="subgraph", nodes=nodes, **figures,
        cause="export", why=why, is_faulty=True,
    )  # fmt: skip
    return [subgraph, *suspects]


def verdict(
    suspects: Sequence[TracedLayer], error: float, is_quantized: bool, quality: Quality | None, task: Task
) -> str:
    loses = _loses(quality, task)
    state = f"The model {_loss(quality)}" if quality and loses else f"The model's output is {_percent(error)} off"
    if suspects:
        first = suspects[0]
        others = f" (and {len(suspects) - 1} more)" if len(suspects) > 1 else ""
        return f"{state}, and the fault lies with {CAUSES[first.cause]} at {first.name}{others}: {first.why}."
    if loses or (not is_quantized and error > 100 * TOLERANCE):
        return f"{state}, but no single layer is at fault: the error adds up over all of them."
    if not is_quantized:
        return "The model matches its original."
    cost = f", and the model {_loss(quality)}" if quality else ""
    return f"No layer adds more error than its rounding explains{cost}."


def _percent(error: float) -> str:
    return f"{error:.2g}%" if error < 10 else f"{error:,.0f}%"


def _loss(quality: Quality) -> str:
    if quality.drop < 0.05 * quality.point:
        return f"loses no {quality.metric} on this data"
    return f"raises {quality.metric} by {quality.drop:.1f}%" if quality.unit == "%" else f"loses {quality.loss}"


def findings_of(
    sentence: str,
    suspects: Sequence[TracedLayer],
    error: float,
    is_quantized: bool,
    quality: Quality | None,
    task: Task,
) -> list[Finding]:
    """Return the verdict as a finding, unless the model simply matches. `sentence` is that verdict."""
    where = (suspects[0].module or suspects[0].nodes[-1]) if suspects and suspects[0].nodes else None
    is_other_model = any(layer.is_faulty and layer.cause != "activations" for layer in suspects)
    if is_other_model or (not is_quantized and error > 100 * TOLERANCE):
        return [Finding.error("output-mismatch", sentence, MEND, where)]
    if loses_clearly(quality, task):
        return [Finding.error("quality-drop", sentence, MEND, where)]
    if suspects or _loses(quality, task):
        return [Finding.warning("quality-drop", sentence, MEND, where)]
    return [Finding.info("quality-drop", sentence)] if is_quantized else []


def runtime_finding(failure: str, operators: Sequence[str], node: str, script: str) -> Finding:
    """Return the finding for a graph that the runtime fails on, or whose optimizations it gets wrong."""
    listed = ", ".join(operators[:8]) + (f" and {len(operators) - 8} more" if len(operators) > 8 else "")
    smallest = f"The smallest subgraph that shows it has these nodes: {listed}."
    report = "trace.save_bug_report(folder), or `workbench trace` with --out, writes it with its inputs and a script."
    if not failure:
        message = f"The file is right with ONNX Runtime's graph optimizations off, and wrong with them on. {smallest}"
        fix = f"Mend the file, or load it with graph_optimization_level=ORT_DISABLE_ALL. For a bug report, {report}"
        return Finding.error("output-mismatch", message, fix, node, script=script)
    known = recognise(failure)
    code = known.code if known else "invalid-graph"
    return Finding.error(code, f"{failure} {smallest}", f"Export the original again. {report}", node, script=script)
