"""The search for a language model that writes: which of its layers can do with 4 bits, and which need 8."""

from typing import TYPE_CHECKING

import numpy as np

from workbench.core import StageFailed
from workbench.generation import cache
from workbench.pipeline.loading import load
from workbench.pipeline.transforming import supply
from workbench.pipeline.transforms.base import Need
from workbench.pipeline.transforms.rounding import Rounded, rounded_weights
from workbench.workspace import Run

if TYPE_CHECKING:
    from workbench.pipeline.search.trials import Search

SHARES = np.linspace(0, 1, 21).round(2).tolist()
"""The shares of the weights that may be given 8 bits."""
TRIALS = 4
AIM = 0.9


def fewest_bits(search: "Search", layers: tuple[str, ...]) -> None:
    """Try 8 bits for all `layers` first, so that there is an answer however soon the time ends. Then close in on the
    least share of them that must keep 8 bits. The weights are rounded once, and that serves every trial."""
    base = search.goal.base.replace(quantize="int4-weights", rounding="nearest")
    safe = search.attempt(base.replace(keep_8bit=layers, embeddings="int8"))
    if not search.passes(safe):
        search.attempt(base.replace(quantize="fp16"))
        return
    assert safe
    if not cache.is_wanted(base) and search.goal.objective == "latency":  # it reads long texts fastest
        search.attempt(search.goal.base.replace(quantize="int8-dynamic"))
    try:
        base = base.replace(rounding="compensated")
        model = load(search.session, search.job, base.resolved())
        rounded = rounded_weights(search.session, supply(search.session, model, Need.CALIBRATION))
    except StageFailed:
        search.attempt(base)  # fails in the same way, as a run with findings
        return
    tried: dict[float, Run] = {}
    share = 0.0
    while len(tried) < TRIALS:
        run = search.attempt(base.replace(keep_8bit=rounded.in_8_bits(share)))
        if not run:
            return
        tried[share] = run
        drops = search.drops()
        low = max((x for x in tried if not search.passes(tried[x])), default=-1)
        high = min((x for x in tried if search.passes(tried[x])), default=1)
        rate = (drops[run.id] - drops[safe.id]) / _harm_left(rounded, share)
        between = [x for x in SHARES if low < x < high]
        if not between:
            return
        allowed = AIM * search.goal.max_drop - drops[safe.id]
        share = next((x for x in between if rate * _harm_left(rounded, x) <= allowed), between[-1])


def _harm_left(rounded: Rounded, share: float) -> float:
    kept = set(rounded.in_8_bits(share))
    return sum(harm for name, (_, harm) in rounded.layers.items() if name not in kept) + 1e-30
