"""The stage that times stored runs against each other."""

from functools import partial
from pathlib import Path
from typing import Any

from workbench.cache import Entry
from workbench.measure.timing import race, speedup
from workbench.targets import TARGETS
from workbench.tasks.inputs import load_inputs

SECONDS = 5.0


def race_runs(
    out: Path, entrants: list[tuple[str, str]], original: Entry, batch_size: int, length: int, threads: int
) -> dict[str, Any]:
    """Each one's time, as a multiple of the first one's. An entrant is a target and a run's folder."""
    batch = load_inputs(original.folder).shaped([length] * batch_size)
    times = race([partial(TARGETS[target].load(Path(folder), threads), batch) for target, folder in entrants], SECONDS)
    return {"slowdowns": [speedup(times[0], each) for each in times]}
