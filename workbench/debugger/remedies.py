"""Puts the changes that could mend a file in order: those that it needs, and then the best value for their bytes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from math import sqrt
from typing import NamedTuple

from workbench.core import Quality, Record, TraceRecord

WORTH_ROUNDING_AFRESH = 0.7
"""A layer is quantized again only if that leaves at most this share of its error."""


class Prospect(Record):
    """What can be done with one layer."""

    afresh: float | None
    """The percentage of error that it would add if it were quantized again, or None if it has no such weights."""
    float_bytes: int
    """The size of its weights in the original."""


class Step(NamedTuple):
    layer: int
    in_float: bool
    gain: float
    """The squared harm that it removes."""
    is_needed: bool


def steps_in_order(trace: TraceRecord, prospects: Sequence[Prospect], file_bytes: int) -> list[Step]:
    """Return every step. After the last of them, all layers that add any error are the original's."""
    faulty_nodes = {node for suspect in trace.suspects if suspect.kind == "subgraph" for node in suspect.nodes}
    faulty = {suspect.name for suspect in trace.suspects if suspect.is_faulty}
    steps = []
    for index, (layer, prospect) in enumerate(zip(trace.layers, prospects, strict=True)):
        is_needed = layer.name in faulty or not faulty_nodes.isdisjoint(layer.nodes)
        harm_left = layer.harm
        if prospect.afresh is not None and prospect.afresh < WORTH_ROUNDING_AFRESH * layer.added:
            harm_left = layer.harm * prospect.afresh / layer.added
            steps.append(Step(index, False, layer.harm**2 - harm_left**2, is_needed))
            is_needed = False
        if harm_left or is_needed:
            steps.append(Step(index, True, harm_left**2, is_needed))

    def value(step: Step) -> tuple[bool, float]:
        """Every change counts as much as an average layer's bytes, so that few are made."""
        added_bytes = prospects[step.layer].float_bytes if step.in_float else 0
        return step.is_needed, step.gain / (added_bytes + file_bytes / len(prospects))

    return sorted(steps, key=value, reverse=True)


def is_within(quality: Quality, max_drop: float) -> bool:
    """Return whether the loss is within the budget with room for chance, since these rows also choose the file.

    The room is one standard error. Answers that change may also cancel out by luck, so the budget must hold if three
    in four of them were for the worse. No room is needed if it holds even were they all.
    """
    with_room = (quality.drop + quality.interval[1]) / 2
    if quality.changed is None or quality.unit != "points":
        return with_room <= max_drop
    changed = 100 - quality.agreement
    changed_with_room = changed + sqrt(changed * (100 - changed) / quality.rows)
    return max(quality.drop, changed) <= max_drop or max(with_room, changed_with_room / 2) <= max_drop


def fewest(least: int, most: int, is_enough: Callable[[int], bool]) -> int:
    """Return about the smallest count that is enough, or else the most. It doubles its stride, and then bisects."""
    too_few = least - 1
    count = least
    while count < most and not is_enough(count):
        too_few = count
        count = min(most, 2 * count - least + 2)
    return bisect_left(range(count), True, lo=too_few + 1, key=is_enough)
