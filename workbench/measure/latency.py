"""The stage that times an export against the original in PyTorch."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from workbench.cache import Entry
from workbench.measure.timing import race, speedup, spread
from workbench.run import Latency, Source
from workbench.targets import TARGETS
from workbench.tasks.model import load
from workbench.tasks.tokens import Tokens

SECONDS = 2.0


def measure(
    out: Path,
    target: str,
    built: Entry,
    model: Source,
    task: str,
    original: Entry,
    batch_size: int,
    length: int,
    threads: int,
) -> Latency:
    torch.set_num_threads(threads)
    batch = Tokens.load(original.folder).shaped([length] * batch_size)
    runners = (TARGETS[target].load(built.folder, threads), load(model.folder, task, attention=None).run)
    ours, baseline = race([partial(run, batch) for run in runners], SECONDS)
    return Latency(
        median_ms=float(np.median(ours)),
        spread_ms=spread(ours),
        speedup=speedup(ours, baseline),
        baseline_ms=float(np.median(baseline)),
        baseline_spread_ms=spread(baseline),
        batch_size=batch_size,
        length=length,
        threads=threads,
    )
