"""Which candidate a search tries next. Every step goes by what earlier trials measured."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from workbench.core import Recipe, StageFailed
from workbench.generation import cache
from workbench.pipeline.layers import analyse_layers
from workbench.pipeline.loading import load
from workbench.pipeline.search import candidates
from workbench.pipeline.search.candidates import Levers
from workbench.pipeline.search.trials import Trials
from workbench.pipeline.transforming import supply
from workbench.pipeline.transforms.base import Need
from workbench.pipeline.transforms.rounding import rounded_weights

BISECTIONS = 4
CASCADES = 3
"""The most large models that are tried with a cascade."""
RUNGS = (3, 2, 1)
"""How many shapes go on untrained, with a short training, and with all the time that is left."""
TIME_TO_TRAIN = 0.3
"""Training begins only if this share of the time is left."""
TEACHING_TIME = 0.2
"""The share of the time in which the original answers the texts that a cascade's small model learns from."""
FIT_TOKENS = (48_000, 24_000, 12_000, 6_000, 3_000)
WORK_PER_SECOND = 1.8e9
"""Block weights times tokens, for each second of the time budget. On two cores, ranking heads and neurons then takes
about a tenth of the time. It is not measured, so that a resumed search makes the same choice."""


def explore(trials: Trials, levers: Levers, with_cascade: bool) -> None:
    base = quantize(trials, levers)
    if levers.writes and trials.runs:
        for recipe in candidates.for_writing():
            trials.attempt(recipe)
    if base is None or not levers.can_prune:
        return
    if levers.most_merged and trials.goal.objective == "latency":
        bisect(trials, candidates.merged(base, levers))
        base = (_cheapest(trials) or trials.runs[0]).recipe
    base = base.replace(calibration_tokens=_fitting_tokens(trials, levers))
    bisect(trials, candidates.pruned(base))
    if with_cascade:  # the large model may take all of the budget, or leave half to the small one
        add_cascades(trials, [_cheapest(trials), _cheapest(trials, share=0.5)])
    untrained = _cheapest(trials)
    if untrained and levers.can_train and trials.seconds_left() > TIME_TO_TRAIN * trials.goal.seconds:
        start = untrained.recipe.replace(calibration_tokens=base.calibration_tokens)
        halve(trials, candidates.smaller_than(start, levers), levers.block_weights)
        if with_cascade:
            add_cascades(trials, [_cheapest(trials)])


def quantize(trials: Trials, levers: Levers) -> Recipe | None:
    """Return the boldest quantization that leaves room for more, or else any that passes."""
    goal = trials.goal
    for recipe in candidates.quantizations(levers, goal.objective):
        run = trials.attempt(recipe)
        if trials.passes(run) and (run.quality.drop <= goal.max_drop / 2 or recipe == levers.int8):
            return recipe
        if not trials.runs and trials.failures[-1].stage not in ("Calibrating", "Quantizing"):
            return None  # the model itself fails, whatever the recipe
    if run and run.quality.drop <= goal.max_drop / 2:
        return None  # plain INT8 does no harm that shows, and it is the rows that are too few
    worst = []
    with suppress(StageFailed):
        worst = [layer.name for layer in analyse_layers(trials.session, trials.job, levers.int8.resolved())]
    for recipe in candidates.fallbacks(levers, goal.objective, worst):
        if trials.passes(trials.attempt(recipe)):
            return recipe
    return None


def bisect(trials: Trials, ladder: Sequence[Recipe]) -> None:
    """Close in on the last recipe that passes, of some that go from the mildest to the boldest."""
    passed = -1
    failed = len(ladder)
    for _ in range(BISECTIONS):
        if failed - passed == 1:
            return
        middle = (passed + failed + 1) // 2
        run = trials.attempt(ladder[middle])
        if run is None:
            return
        if trials.passes(run):
            passed = middle
        else:
            failed = middle


def halve(trials: Trials, ladder: Sequence[Recipe], block_weights: int) -> None:
    """Successive halving: try shapes untrained, train the closest misses a little, and train the best of those long."""
    latest: dict[Recipe, Any] = {}

    def misses(count: int) -> list[Recipe]:
        missed = [shape for shape, run in latest.items() if run and not trials.passes(run)]
        return sorted(missed, key=lambda shape: latest[shape].quality.divergence)[:count]

    untrained, short, long = RUNGS
    for shape in ladder:
        if len(misses(untrained)) < untrained:
            latest[shape] = trials.attempt(shape)

    tokens = int(max(1000, round(min(block_weights / 8, _affordable_tokens(trials, block_weights)), -3)))
    trained = None
    for shape in misses(short):
        latest[shape] = trials.attempt(shape.replace(distill_tokens=tokens))
        trained = latest[shape] or trained
    if trained is None:
        return

    pace = trained.training.tokens / trained.training.seconds
    overhead = trained.seconds - trained.training.seconds
    affordable = min(block_weights, 0.85 * pace * (trials.seconds_left() - 2 * overhead))
    if affordable > 2 * tokens:
        for shape in misses(long):
            trials.attempt(shape.replace(distill_tokens=_rounded(affordable)))


def add_cascades(trials: Trials, large_models: Sequence[Any]) -> None:
    """Try each with a cascade, which measures every share, and then at the best share."""
    quantized = trials.runs[0].latency
    pace = 1000 * quantized.batch_size * quantized.length / quantized.median_ms
    earlier = [run.recipe.cascade_tokens for run in _stored(trials) if run.cascade]
    tokens = earlier[-1] if earlier else _rounded(min(10**7, max(1000, TEACHING_TIME * trials.goal.seconds * pace)))
    for large in filter(None, large_models):
        run = trials.attempt(large.recipe.replace(cascade=0.5, cascade_tokens=tokens))
        share = run and trials.judge.best_share(run)
        if share:
            trials.attempt(run.recipe.replace(cascade=share))


def explore_bits(trials: Trials, layers: tuple[str, ...]) -> None:
    """Find how few of a language model's layers need 8 bits. The weights are rounded once, for every trial."""
    goal = trials.goal
    base = goal.base.replace(quantize="int4-weights", rounding="nearest")
    # With 8 bits for all there is an answer, however soon the time ends.
    if not trials.passes(trials.attempt(base.replace(keep_8bit=layers, embeddings="int8"))):
        trials.attempt(base.replace(quantize="fp16"))
        return
    if not cache.is_wanted(base) and goal.objective == "latency":  # it reads long texts fastest
        trials.attempt(goal.base.replace(quantize="int8-dynamic"))
    base = base.replace(rounding="compensated")
    try:
        model = load(trials.session, trials.job, base.resolved())
        rounded = rounded_weights(trials.session, supply(trials.session, model, Need.CALIBRATION))
    except StageFailed:
        trials.attempt(base)  # fails in the same way, as a run with findings
        return
    ladder = [base.replace(keep_8bit=rounded.in_8_bits(1 - share)) for share in candidates.SHARES_IN_4_BITS]
    bisect(trials, list(dict.fromkeys(ladder)))


def _cheapest(trials: Trials, share: float = 1) -> Any:
    """Return the best trial without a cascade that is within this share of the budget, or None."""
    passing = [run for run in trials.runs if not run.cascade and trials.passes(run, share)]
    if trials.goal.objective == "size":
        return min(passing, key=lambda run: run.size_bytes, default=None)
    return max(passing, key=lambda run: run.latency.speedup, default=None)


def _fitting_tokens(trials: Trials, levers: Levers) -> int:
    earlier = [run.recipe.calibration_tokens for run in _stored(trials) if run.recipe.neurons]
    if earlier:  # resuming with another time budget redoes nothing
        return earlier[-1]
    affordable = _affordable_tokens(trials, levers.block_weights)
    return next((count for count in FIT_TOKENS if count <= affordable), FIT_TOKENS[-1])


def _affordable_tokens(trials: Trials, block_weights: int) -> float:
    return trials.goal.seconds * WORK_PER_SECOND / max(1, block_weights)


def _stored(trials: Trials) -> list[Any]:
    return [run for run in trials.session.store.runs() if run.job == trials.job]


def _rounded(tokens: float) -> int:
    return int(float(f"{tokens:.2g}"))
