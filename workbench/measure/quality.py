"""The stage that runs a finished export at the awkward shapes, and then scores it on the data."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from workbench.cache import Entry
from workbench.measure.cases import CASES, load_cases, save_cases
from workbench.measure.company import batch_dependence
from workbench.measure.verify import run_case
from workbench.progress import track
from workbench.targets import TARGETS
from workbench.tasks import TASKS
from workbench.tasks.base import Files
from workbench.tasks.examples import Examples
from workbench.tasks.inputs import load_inputs

MAX_SAVED = 2_000_000
"""Bytes of one saved answer. A language model gives a whole vocabulary for each token."""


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

    Where the target allows it, each thread takes batches of its own, which gets more done than sharing out one.
    """
    lanes = threads if TARGETS[target].side_by_side else 1
    run = TARGETS[target].load(built.folder, threads // lanes)
    cases = [(case[0], run_case(run, case)) for case in load_cases(probes.folder / CASES)]
    company = batch_dependence(run, max(cases, key=lambda case: len(np.atleast_1d(case[1]))))
    save_cases(out / CASES, cases[:1] + [case for case in cases[1:] if case[1].nbytes <= MAX_SAVED])
    del cases
    inputs = load_inputs(data.folder)
    lengths = inputs.lengths

    def answer(group: range) -> list[np.ndarray]:
        rows = zip(group, np.atleast_1d(run(inputs.batch(group))), strict=False)
        return [TASKS[task].trim(output, lengths[index], inputs.key(index)) for index, output in rows]

    def outputs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        groups = inputs.in_order(batch_size)
        with np.load(answers.folder / "outputs.npz") as expected, ThreadPoolExecutor(lanes) as pool:
            for start in track(range(0, len(groups), 8 * lanes)):
                some = groups[start : start + 8 * lanes]
                for group, ours in zip(some, pool.map(answer, some), strict=True):
                    yield from zip(ours, (expected[str(index)] for index in group), strict=False)

    scored = TASKS[task].score(outputs(), Examples.load(rows), Files(original.folder / "files"))
    return scored._asdict() | {"company": company}
