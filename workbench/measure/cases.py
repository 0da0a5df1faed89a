"""Inputs at awkward shapes, stored with the outputs that they should give."""

from pathlib import Path
from typing import Any

import numpy as np

from workbench.tasks.tokens import Batch, Tokens

CASES = "cases.npz"
EXAMPLE = (11, 7)
"""The row lengths that models are exported with."""
PROBES = ((3,), (19, 5, 12, 19, 4), (67, 30, 8), (260,))
Case = tuple[Batch, np.ndarray]


def probes(tokens: Tokens, second_type: bool) -> list[Batch]:
    """With padding, and with a second token type, so that a dropped or swapped input shows."""
    batches = [tokens.shaped([min(length, tokens.max_length) for length in lengths]) for lengths in PROBES]
    for batch in batches:
        if second_type and "token_type_ids" in batch:
            mask = batch["attention_mask"]
            batch["token_type_ids"] = mask * (mask.cumsum(1) > mask.sum(1, keepdims=True) // 2)
    return batches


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
