"""Inputs at awkward shapes, stored with the outputs that they should give."""

from pathlib import Path
from typing import Any

import numpy as np

from workbench.tasks.inputs import Inputs
from workbench.tasks.tokens import Batch, shape_of

CASES = "cases.npz"
PROBES = ((3,), (19, 5, 12, 19, 4), (67, 30, 8), (260,))
Case = tuple[Batch, np.ndarray]


def probes(inputs: Inputs) -> list[Batch]:
    """The example; its shape with other contents; one axis changed at a time; and then shapes far from it."""
    example = inputs.example()
    rows, length = shape_of(example)
    near = (
        [length // 2 + 1] * (rows - 1) + [length],
        [length] * (1 if rows > 1 else 3),
        [length + length // 3 + 5] * rows,
    )
    batches = [example, *map(inputs.shaped, (*near, *PROBES, *([n] for n in inputs.buckets)))]
    return list({tuple(x.tobytes() for x in batch.values()): batch for batch in batches}.values())


def save_cases(path: Path, cases: list[Case]) -> None:
    arrays: dict[str, Any] = {
        f"{index}/{name}": array
        for index, (batch, expected) in enumerate(cases)
        for name, array in (batch | {"expected": expected}).items()
    }
    np.savez(path, **arrays)


def load_cases(path: Path) -> list[Case]:
    batches: dict[str, Batch] = {}
    with np.load(path) as arrays:
        for key, array in arrays.items():
            index, name = key.split("/", 1)
            batches.setdefault(index, {})[name] = array
    return [(batch, batch.pop("expected")) for batch in batches.values()]
