"""The last part of a search: how narrow the model can be made, given the time that is left to train it."""

import math
from typing import TYPE_CHECKING, Any

from workbench.core import Recipe

if TYPE_CHECKING:
    from workbench.pipeline.search.trials import Search

MIN_WIDTH = 128
WIDTH_STEP = 32
UNTRAINED_TRIALS = 2
GROWTH = 1.2
WELL_TRAINED = 150_000
"""By so many tokens, distillation has made most of its gain."""
FIRST_WORK = 2e9
"""Block weights times distilled tokens, for each second of the budget. The first, short distillation then takes about
a thirtieth of it."""
NEAR_MISS = 1.15
ROOM = 0.75
"""The share of the budget that pruning should take before narrowing begins."""
AIM = 0.93
"""The share of the budget that a long distillation aims at, since there may be no time for another."""


def narrowest(search: "Search", base: Recipe) -> Recipe | None:
    """Return the narrowest recipe that passes, or None. Untrained trials find the width. Each distilled trial then
    shows how fast training goes and how much it wins back, so that the next and longer one can be narrower."""
    start = next(run for run in search.trials if run.recipe == base.resolved())
    if start.recipe.prune != "none":  # a little less pruning leaves room for narrowing, which then removes more
        roomy = [run for run in search.trials if run.recipe.prune != "none" and search.passes(run, ROOM)]
        start = max(roomy, key=lambda run: run.recipe.share_removed, default=start)
    base = start.recipe.replace(smooth=False)  # in a narrow model, smoothing costs more time than it saves error
    whole = search.whole_width
    weights = search.block_weights()
    untrained: dict[int, Any] = {}

    def width_for(left: float) -> int:
        drops = search.drops()
        by_width = {width: drops[run.id] for width, run in untrained.items()}
        return next_width(by_width, whole, drops[start.id], AIM * search.goal.max_drop / left)

    width = whole // 2 // WIDTH_STEP * WIDTH_STEP
    tokens = int(max(1000, round(min(weights / 8, search.goal.seconds * FIRST_WORK / weights), -3)))
    while len(untrained) < UNTRAINED_TRIALS and all(abs(width - tried) > tried / 4 for tried in untrained):
        run = search.attempt(base.replace(width=width))
        if not run:
            return None
        untrained[width] = run
        width = width_for(loss_left(1, tokens, 8 * tokens))
    safe = width_for(0.9)  # the first distillation should pass too, in case the long one does not
    width = safe if safe <= 0.75 * whole else min(untrained, key=lambda tried: abs(tried - width))
    while True:
        run = search.attempt(base.replace(width=width, distill_tokens=tokens))
        if not (run and run.training and run.quality):
            break
        pace = run.training.tokens / run.training.seconds
        overhead = run.seconds - run.training.seconds
        planned = next_tokens(tokens, pace * (search.seconds_left() - overhead), weights)
        if not planned:
            break
        divergences = {tried: each.quality.divergence for tried, each in untrained.items()}
        before = expected(divergences, whole, start.quality.divergence, width)
        chosen = width_for(loss_left(min(1, run.quality.divergence / max(before, 1e-9)), tokens, planned))
        slower = max(0.9, (1 + chosen / width) / 2)  # a wider student takes longer, and the teacher does not
        width = chosen
        tokens = int(round(planned / slower, -3))
    if run and not search.passes(run) and search.passes(run, NEAR_MISS) and run.recipe.embeddings == "int4":
        search.attempt(run.recipe.replace(embeddings="int8"))  # as fast, a little closer, and no new training
    narrowed = [run.recipe for run in search.trials if run.recipe.width and search.passes(run)]
    return min(narrowed, key=lambda recipe: (recipe.width, -recipe.distill_tokens), default=None)


def expected(losses: dict[int, float], whole: int, floor: float, width: int) -> float:
    """Return the loss to expect at a width, from the nearest one that was tried.

    `floor` is the loss at the `whole` width. What narrowing adds to it grows as a power of whole / width - 1.
    """
    near = min(losses, key=lambda tried: abs(math.log(tried / width)))
    return floor + max(losses[near] - floor, 0) * ((whole / width - 1) / (whole / near - 1)) ** GROWTH


def next_width(drops: dict[int, float], whole: int, floor: float, allowed: float) -> int:
    """Return the least width whose drop should be within `allowed`, and at least half of any that was tried."""
    widths = [width for width in range(2 * WIDTH_STEP, whole, WIDTH_STEP) if 2 * width >= min(drops)]
    return next((width for width in widths if expected(drops, whole, floor, width) <= allowed), widths[-1])


def next_tokens(last: int, affordable: float, most: int) -> int:
    """Return the length of the next distillation, or 0 if it would not be much longer than the last.

    It is eight times the last if a far longer one could still follow, and otherwise it takes all the time.
    """
    tokens = 8 * last if min(affordable, most) > 32 * last else min(affordable, most)
    return int(float(f"{tokens:.2g}") if tokens > 2 * last else 0)


def loss_left(measured: float, tokens: int, planned: int) -> float:
    """Return the share of a narrowed model's loss that `planned` tokens of distillation should leave, given the share
    that fewer tokens were measured to leave. A short run may gain nothing, where a long one gains a little."""
    at_most = 1 - 0.1 * min(1, planned / WELL_TRAINED)
    return max(measured / 2, min(measured ** ((planned / tokens) ** 0.1), at_most))
