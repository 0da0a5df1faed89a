"""The checks on finding and mending a fault. They go by what was planted, and not by what the debugger says."""

from collections.abc import Iterable
from types import SimpleNamespace

from workbench.core import Layer, TraceRecord
from workbench.lessons.cases import Case
from workbench.lessons.checks import Hint, exercise, name_in, on_each
from workbench.lessons.feedback import Answer, Unanswered
from workbench.workspace import Run

NOT_THAT_CAUSE = {
    "weights": "Its weights are the original's. Compare `from_weights` with `added`, and read the layer's `why`.",
    "activations": "Nothing rounds the activations of that layer. Look at its weights, and at its operators.",
    "export": "Its operators do what the original's do. Look at the numbers that they are given.",
}
NO_SUCH_LAYER = "No layer has that name. Copy the whole name, with all its dots."


def _named(typed: str, names: Iterable[str]) -> list[str]:
    """Return the layer of this name, or else those whose names end in it."""
    name = name_in(typed)
    endings = [each for each in names if f".{each.casefold()}".endswith(f".{name}")]
    return [each for each in endings if each.casefold() == name] or endings


@exercise
def culprit(answer: Answer, layers: list[Layer]) -> Hint:
    """Give the layer's name in quotes."""
    errors = {layer.name: layer.error for layer in layers}
    found = _named(answer(), errors)
    if len(found) != 1:
        return f"{len(found)} layers have such a name. Give its number too." if found else NO_SUCH_LAYER
    if errors[found[0]] < max(errors.values()):
        return f"Quantizing that layer moves the output by {errors[found[0]]:.2f}%. Another does more harm."
    return None


@on_each(
    ([0, 0, 30, 0, 0], [0, 0, 30, 55, 41]),
    ([1.5, 2, 1, 24, 2], [1.5, 2.5, 2.7, 24, 19]),
    ([40, 0, 0], [40, 35, 60]),
    ([0, 9, 0, 0], [0, 9, 12, 50]),
    ([0.1, 0.1, 7], [0.1, 0.2, 7]),
)
def suspect(answer: Answer, added: list[float], built_up: list[float]) -> Hint:
    """Return the name of one layer. max(layers, key=...) finds the layer for which something is largest."""
    names = [f"layer.{number}" for number in range(len(added))]
    layers = [SimpleNamespace(name=a, added=b, built_up=c) for a, b, c in zip(names, added, built_up, strict=True)]
    given = answer(layers)
    if given not in names:
        return "Return the layer's name, which is layer.name."
    number = names.index(given)
    if added[number] == max(added):
        return None
    if built_up[number] == max(built_up):
        return "That layer has the most error, but it only passes on what it was given. Go by the error that it adds."
    if added[number] > 0:
        return "In a quantized model every layer adds a little. Look for the one that adds most."
    return "That layer adds no error of its own. Go by `added`, and take the largest."


@exercise
def diagnosis(answer: Answer, case: Case, trace: TraceRecord) -> Hint:
    """Give two texts, as (the layer's name, the cause)."""
    place, cause = answer()
    names = [layer.name for layer in trace.layers]
    at_fault = [number for number, layer in enumerate(trace.layers) if case.node in layer.nodes]
    if not at_fault:
        return "That is the trace of another file. Trace this case's file first."
    found = _named(place, names)
    if len(found) != 1:
        return f"{len(found)} layers have such a name. Give its number too." if found else NO_SUCH_LAYER
    number = names.index(found[0])
    if number < at_fault[0]:
        return "The two models still agree at that layer. The fault lies further on."
    if number not in at_fault:
        return "The error has built up there, but it began earlier. Which layer adds error when its input is right?"
    if name_in(cause) not in NOT_THAT_CAUSE:
        return 'The place is right. The cause is one of "weights", "activations" and "export".'
    return None if name_in(cause) == case.cause else f"The place is right. {NOT_THAT_CAUSE[name_in(cause)]}"


@exercise
def mended(answer: Answer, case: Case) -> Hint:
    """Give the run that trace.mend() returns."""
    run = answer.written
    if run is None:
        raise Unanswered
    if not isinstance(run, Run):
        return "That is no run. Call the trace's mend(), with its brackets, and give what it returns."
    if not run.mended:
        return "That run is a fresh export, or the broken file itself. Mend the file, with the trace's mend()."
    if run.mended.file != case.file.name:
        return f"That is a mended copy of {run.mended.file}. Mend the trace of {case.file.name}."
    if not (run.ok and (run.mended.in_float or run.mended.rounded_afresh)):
        return "The fault is still there. With a smaller max_drop, mending has to put it right."
    return None
