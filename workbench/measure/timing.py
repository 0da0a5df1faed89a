"""Timing by taking turns: a ratio taken within one round holds even when the machine's speed drifts."""

import time
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.core import Latency
from workbench.tasks import Batch, Runner, shape_of

MIN_ROUNDS = 7
REPEATS = 3
PAUSE = 0.02
"""Long enough for the last runner's threads to stop spinning."""


def race(calls: Sequence[Callable[[], Any]], seconds: float, pause: float = PAUSE) -> np.ndarray:
    """Return milliseconds as calls by rounds by repeats. The first round and each turn's first call only warm up."""
    rounds: list[list[list[float]]] = []
    start = time.perf_counter()
    # No progress is reported: a browser that redraws would take a core from whoever is being timed.
    while len(rounds) <= MIN_ROUNDS or time.perf_counter() - start < seconds:
        rounds.append([])
        for call in calls:
            time.sleep(pause)
            rounds[-1].append(timeit.repeat(call, number=1, repeat=REPEATS + 1)[1:])
    return 1000 * np.array(rounds[1:]).transpose(1, 0, 2)


def speedup(times: np.ndarray, baseline: np.ndarray) -> float:
    return float(np.median(np.median(baseline, axis=1) / np.median(times, axis=1)))


def spread(times: np.ndarray) -> float:
    return float(np.subtract(*np.percentile(times, [75, 25])))


def latency(run: Runner, original: Runner, batch: Batch, unit: str, threads: int, seconds: float) -> Latency:
    """Return the latency of a model that takes turns with the original on this batch."""
    ours, baseline = race([partial(run, batch), partial(original, batch)], seconds)
    return Latency(
        median_ms=float(np.median(ours)),
        spread_ms=spread(ours),
        speedup=speedup(ours, baseline),
        baseline_ms=float(np.median(baseline)),
        baseline_spread_ms=spread(baseline),
        batch_size=shape_of(batch)[0],
        length=shape_of(batch)[1],
        threads=threads,
        unit=unit,
    )
