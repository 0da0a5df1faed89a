"""The stage that times an export against the original."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from workbench.cache import Entry
from workbench.measure.timing import race, speedup, spread
from workbench.run import Latency, Source
from workbench.targets import TARGETS
from workbench.tasks.inputs import load_inputs
from workbench.tasks.original import open_original
from workbench.tasks.tokens import shape_of

SECONDS = 2.0


def measure(
    out: Path,
    target: str,
    built: Entry,
    model: Source,
    task: str,
    example: Entry,
    batch_size: int,
    length: int,
    threads: int,
) -> Latency:
    torch.set_num_threads(threads)
    batch = load_inputs(example.folder).shaped([length] * batch_size)
    runners = (TARGETS[target].load(built.folder, threads), open_original(model, task))
    ours, baseline = race([partial(run, batch) for run in runners], SECONDS)
    return Latency(
        median_ms=float(np.median(ours)),
        spread_ms=spread(ours),
        speedup=speedup(ours, baseline),
        baseline_ms=float(np.median(baseline)),
        baseline_spread_ms=spread(baseline),
        batch_size=shape_of(batch)[0],
        length=shape_of(batch)[1],
        threads=threads,
    )
