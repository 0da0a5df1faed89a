"""Runs a model on the data. Outputs are streamed, so that memory does not grow with the data."""

import zipfile
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from workbench.core import Fault
from workbench.core.progress import in_lanes
from workbench.tasks import Inputs, Runner, Task

OUTPUTS = "outputs.npz"


def outputs(
    run: Runner, task: Task, inputs: Inputs, groups: Sequence[Sequence[int]], lanes: int = 1
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each example's number and trimmed output. Each group is one batch, and `lanes` batches run at once."""
    lengths = inputs.lengths

    def answer(group: Sequence[int]) -> list[tuple[int, np.ndarray]]:
        rows = zip(group, np.atleast_1d(run(inputs.batch(group))), strict=False)
        trimmed = [(index, task.trim(output, lengths[index], inputs.key(index))) for index, output in rows]
        for index, output in trimmed:
            if not np.isfinite(output).all():
                fix = "A value probably overflows, as float16 does at 65,504. Keep more of the model in fp32."
                raise Fault("non-finite", f"The model gives NaN or infinity on example {index + 1} of the data.", fix)
        return trimmed

    return chain.from_iterable(in_lanes(answer, groups, lanes))


def in_order(numbered: Iterator[tuple[int, np.ndarray]]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield outputs by rising number, holding back those that come early."""
    early, due = dict[int, np.ndarray](), 0
    for index, output in numbered:
        early[index] = output
        while due in early:
            yield due, early.pop(due)
            due += 1


def save_outputs(run: Runner, task: Task, inputs: Inputs, batch_size: int | None, folder: Path) -> None:
    """Write the original's output for each example, for runs to be scored against."""
    with zipfile.ZipFile(folder / OUTPUTS, "w") as archive:
        for index, output in outputs(
            run, task, inputs, inputs.in_order(batch_size) if batch_size else inputs.by_length()
        ):
            with archive.open(f"{index}.npy", "w") as file:
                np.save(file, output)


def beside_saved(ours: Iterator[tuple[int, np.ndarray]], folder: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each output together with the one that `save_outputs` wrote for the same example."""
    with np.load(folder / OUTPUTS) as expected:
        yield from ((output, expected[str(index)]) for index, output in ours)


def is_constant(folder: Path) -> bool:
    """Return whether the outputs that `save_outputs` wrote are the same for every example."""
    with np.load(folder / OUTPUTS) as saved:
        first = saved["0"]
        return all(x.shape == first.shape and np.allclose(x, first, rtol=1e-6, atol=1e-9) for x in saved.values())
