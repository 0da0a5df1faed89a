"""Decides which trials are within the budget, with a stated confidence and without rewarding luck.

A trial's drop rests on the few answers that changed, so among several like trials the best score is mostly the
luckiest. Two things guard against that. A trial is held to the upper end of its paired interval. And the trials are
tested in an order that no label has a say in, from the one nearest to the original to the furthest, where none passes
once an earlier one has failed. This is a fixed-sequence test, as in Learn then Test (Angelopoulos et al. 2021): a
sequence of any length has the error rate of one test. Several sequences share the error rate equally.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import NormalDist
from typing import Any

from workbench.core import Quality
from workbench.scoring.summary import Z

CONFIDENCE = 0.85


@dataclass(frozen=True)
class Judge:
    max_drop: float
    sequences: int = 1
    """One for the trials without a cascade, and one for each large model that may be given a cascade."""

    def margin(self, quality: Quality) -> float:
        """Return how much more than its measured drop a trial may lose."""
        error_rate = (1 - CONFIDENCE) / self.sequences
        if quality.changed == 0 and not quality.own and quality.agreement == 100:
            return -math.log(error_rate) * 100 / quality.rows  # a rate of change that so few rows could have missed
        return max(0, quality.interval[1] - quality.drop) * NormalDist().inv_cdf(1 - error_rate) / Z

    def in_sequence(self, qualities: Iterable[Quality]) -> list[float]:
        """Return the most that each may lose, which is never less than for one that came before it."""
        return list(accumulate((quality.drop + self.margin(quality) for quality in qualities), max))

    def bounds(self, runs: Sequence[Any]) -> dict[str, float]:
        """Return the most that each trial may lose, by its id. A cascade's sequence is that of its rising shares."""
        plain = sorted((run for run in runs if not run.cascade), key=lambda run: run.quality.divergence)
        found = dict(zip((run.id for run in plain), self.in_sequence(run.quality for run in plain), strict=True))
        for run in runs:
            if run.cascade:
                milder = [point.quality for point in run.cascade.curve if point.share < run.recipe.cascade]
                found[run.id] = self.in_sequence([*milder, run.quality])[-1]
        return found

    def best_share(self, run: Any) -> float:
        """Return the share at which a cascade is fastest within the budget, or 0 if it is best left out."""
        curve = run.cascade.curve
        bounds = self.in_sequence(point.quality for point in curve)
        allowed = [point for point, bound in zip(curve, bounds, strict=True) if bound <= self.max_drop]
        fastest = min(allowed, key=lambda point: point.time, default=None)
        return fastest.share if fastest and fastest.time < 1 else 0

    def rows_needed(self, quality: Quality) -> int | None:
        """Return how many rows would show that a trial is within the budget, if its measured drop is the true one."""
        room = self.max_drop - quality.drop
        if room <= 0:
            return None
        power = 1 if quality.changed == 0 else 2  # a margin shrinks with the root of the rows, unless nothing changed
        return math.ceil(quality.rows * (self.margin(quality) / room) ** power)


def front(costs: Sequence[tuple[float, ...]]) -> list[bool]:
    """Return whether each is on the Pareto front: no other is as low in every cost, and lower in one."""

    def beats(one: tuple[float, ...], other: tuple[float, ...]) -> bool:
        return one != other and all(ours <= theirs for ours, theirs in zip(one, other, strict=True))

    return [not any(beats(other, each) for other in costs) for each in costs]
