"""Shares a budget of weights among the sub-layers, from their measured loss and measured time."""

from workbench.core import Record, WorkbenchError
from workbench.engine import Output


class RankedSublayer(Record):
    """One attention or feed-forward, whose units are "heads" of `size` columns or "neurons" of one."""

    name: str
    kind: str
    size: int
    width: int
    """The model's hidden width."""
    weights: int
    calls: int
    """How often it runs in one pass: more than once if layers are shared."""
    first_token_only: bool
    order: list[int]
    """Its units, the most valuable first."""
    losses: list[tuple[int, float]]
    """For some numbers of units kept, the measured loss."""
    grouped: dict[int, int] = {}
    """Where heads share keys and values: the numbers of heads that can be kept, and the weights that each leaves."""
    gated: bool = False


class Ranking(Output):
    """Every sub-layer's ranking, and the number of weights in the model's blocks."""

    sublayers: list[RankedSublayer]
    weights: int


def weights_left(sublayer: RankedSublayer, units: int) -> float:
    return sublayer.grouped.get(units, sublayer.weights / len(sublayer.order) * units)


def allocate(sublayers: list[RankedSublayer], times: list[tuple[float, float]], remove: float) -> list[int]:
    """Return the number of units to keep in each sub-layer so that `remove` weights are gone.

    `times` holds each sub-layer's fixed time and its time for each unit. The step that loses least for what it
    saves is taken, again and again. Time and bytes count alike, each as a share of the whole. Dropping a
    sub-layer also saves its fixed time, so a nearly empty one tends to go altogether.
    """
    kept = [len(sublayer.order) for sublayer in sublayers]
    losses = [dict(sublayer.losses) for sublayer in sublayers]
    all_weights = sum(sublayer.weights for sublayer in sublayers)
    all_time = sum(fixed + slope * units for (fixed, slope), units in zip(times, kept, strict=True))

    def cost(index: int, units: int) -> float:
        fixed, slope = times[index]
        return (fixed * bool(units) + slope * units) / all_time + weights_left(sublayers[index], units) / all_weights

    def added(index: int, units: int) -> float:
        return weights_left(sublayers[index], units) - weights_left(sublayers[index], kept[index])

    def rate(index: int, units: int) -> float:
        """Return the change in loss for each unit of cost, between a sub-layer's present size and this one."""
        return (losses[index][units] - losses[index][kept[index]]) / (cost(index, kept[index]) - cost(index, units))

    while remove > 0 and any(kept):
        steps = [(i, units) for i, curve in enumerate(losses) for units in curve if units < kept[i]]
        saved = {(i, units): -added(i, units) for i, units in steps}
        # Never go further past the budget than the smallest step must.
        most = max(remove, min(saved.values()))
        index, units = min((step for step in steps if saved[step] <= most), key=lambda step: rate(*step))
        remove -= saved[index, units]
        kept[index] = units

    # A head is a large step. What it took beyond the budget goes back where it helps most.
    while steps := [(i, units) for i, curve in enumerate(losses) for units in curve if 0 < added(i, units) <= -remove]:
        index, units = max(steps, key=lambda step: rate(*step))
        remove += added(index, units)
        kept[index] = units
    return kept


def by_kind(sublayers: list[RankedSublayer], kept: list[int]) -> dict[str, tuple[int, ...]]:
    """Return the counts as a recipe holds them: heads and neurons, with one count for each layer."""
    pairs = list(zip(sublayers, kept, strict=True))
    return {kind: tuple(units for sublayer, units in pairs if sublayer.kind == kind) for kind in ("heads", "neurons")}


def whole(sublayers: list[RankedSublayer]) -> dict[str, tuple[int, ...]]:
    return by_kind(sublayers, [len(sublayer.order) for sublayer in sublayers])


def from_recipe(sublayers: list[RankedSublayer], counts: dict[str, tuple[int, ...]]) -> list[int]:
    for kind, most in whole(sublayers).items():
        if len(counts[kind]) != len(most) or any(map(int.__gt__, counts[kind], most)):
            raise WorkbenchError(
                f"{kind}={counts[kind]} does not fit this model, which has {kind}={most}. "
                "Give one count for each layer, none above the model's own."
            )
    remaining = {kind: iter(units) for kind, units in counts.items()}
    kept = [next(remaining[sublayer.kind]) for sublayer in sublayers]
    for sublayer, units in zip(sublayers, kept, strict=True):
        if sublayer.grouped and units not in sublayer.grouped:
            raise WorkbenchError(
                f"heads={counts['heads']} does not fit this model, whose heads share keys and values in equal groups. "
                f"In place of {units}, give one of {', '.join(map(str, sublayer.grouped))}."
            )
    return kept


def removed(sublayers: list[RankedSublayer], kept: list[int]) -> float:
    return sum(s.weights - weights_left(s, units) for s, units in zip(sublayers, kept, strict=True))
