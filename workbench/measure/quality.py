"""The stage that runs a finished export at the awkward shapes, and then scores it on the data."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from workbench.cache import Entry
from workbench.measure.cases import CASES, load_cases, save_cases
from workbench.measure.verify import run_case
from workbench.progress import track
from workbench.targets import TARGETS
from workbench.tasks import TASKS, read_config
from workbench.tasks.examples import Examples
from workbench.tasks.tokens import Tokens


def score(
    out: Path,
    target: str,
    built: Entry,
    probes: Entry,
    task: str,
    original: Entry,
    rows: Path,
    data: Entry,
    answers: Entry,
    batch_size: int,
    threads: int,
) -> dict[str, Any]:
    """At the job's batch size, because dynamic INT8 answers a little differently in company.

    Each thread takes batches of its own, which gets more done than sharing out one small batch.
    """
    run = TARGETS[target].load(built.folder, 1)
    save_cases(out / CASES, [(case[0], run_case(run, case)) for case in load_cases(probes.folder / CASES)])
    tokens = Tokens.load(data.folder)
    lengths = tokens.lengths

    def outputs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        groups = tokens.in_order(batch_size)
        with np.load(answers.folder / "outputs.npz") as expected, ThreadPoolExecutor(threads) as pool:
            for start in track(range(0, len(groups), 8 * threads)):
                some = groups[start : start + 8 * threads]
                for group, batch in zip(some, pool.map(run, map(tokens.batch, some)), strict=True):
                    for index, output in zip(group, batch, strict=True):
                        yield TASKS[task].trim(output, lengths[index]), expected[str(index)]

    quality, changes = TASKS[task].score(outputs(), Examples.load(rows), read_config(original.folder / "files"))
    return {"quality": quality, "changes": changes}
