"""Says in a few words how a layer's activations or operators go wrong."""

import re

import numpy as np

from workbench.debugger.distance import Ruler
from workbench.debugger.effects import Layer, Side
from workbench.debugger.rounding import MASKED, Rounded

FUNCTIONS = re.compile(r"[Ee]lu|Erf|Tanh|Sigmoid|Swish|Soft|Mish")
"""The operators that are neither plain arithmetic nor only move numbers."""


def about_rounding(rounded: Rounded | None) -> str:
    if rounded is None:
        return "it rounds its activations to 8 bits"
    limits = f"the range from {rounded.low:.3g} to {rounded.high:.3g}"
    with np.errstate(all="ignore"):
        beyond = np.square(rounded.before - rounded.before.clip(rounded.low, rounded.high), dtype=float).sum()
        is_clipping = 2 * beyond > np.square(rounded.after - rounded.before, dtype=float).sum()
    if rounded.low < MASKED and not is_clipping:
        return (
            f"its range reaches {rounded.low:.2g} to take in the attention mask, which leaves no steps for the scores"
        )
    typical = np.median(np.abs(rounded.before[rounded.before != 0]))
    # A few clipped outliers can make most of the squared error, while coarse steps wipe out all the other values.
    if is_clipping and typical > rounded.step:
        return f"{100 * rounded.clipped:.2g}% of its activations lie outside {limits}, and are clipped"
    return f"it rounds activations of a typical size of {typical:.2g} in steps of {rounded.step:.2g}, to cover {limits}"


def about_operators(layer: Layer, fed: np.ndarray, ruler: Ruler) -> str:
    """Say how a layer with the right weights goes wrong, as far as its errors and its operators show."""
    real = ruler.real
    if real is not None and ruler.by_token(fed) is not None and real.all(axis=1).any() and not real.all():
        errors = ruler.errors(fed, layer.pair.expected)
        in_padded_row = np.broadcast_to(~real.all(axis=1, keepdims=True), real.shape)[real]
        if errors[in_padded_row].mean() > 2 * errors[~in_padded_row].mean():
            return "it goes wrong in padded rows, so it does not apply the attention mask as the original does"
    ours = _functions(layer.ours)
    theirs = _functions(layer.theirs)
    if ours != theirs:
        return f"it applies {_listed(ours)} where the original applies {_listed(theirs)}"
    return "its operators compute something other than the original's"


def _functions(side: Side) -> set[str]:
    same = {"Erf": "Gelu", "BiasGelu": "Gelu", "Attention": "Softmax", "MultiHeadAttention": "Softmax"}
    op_types = {same.get(node.op_type, node.op_type) for node in side.own_nodes()}
    return set(filter(FUNCTIONS.search, op_types))


def _listed(functions: set[str]) -> str:
    return " and ".join(sorted(functions)) or "no such function"
