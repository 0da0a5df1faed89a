"""Checks an export that is fed token by token against the original, which reads each text whole."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.core import Fault, Finding
from workbench.generation.loop import Writer
from workbench.inputs import MASK, Batch, Inputs

STEPS = 24
CHUNK = 3
"""A check ends in so many single tokens, after a piece of several."""
LONGEST = 1200
Case = tuple[Batch, np.ndarray]
"""A batch, and the last logits that it should give."""


def expected_steps(model: Any, inputs: Inputs) -> Iterator[Case]:
    """Yield batches that are padded on the left, with the last logits of each row when it is read whole and alone.

    The last batch crosses the model's sliding window in its single steps, and then goes well past it.
    """
    import torch

    window = getattr(model.config, "sliding_window", None) or 0
    batches = [[STEPS + 8], [STEPS + 30, STEPS + 1, STEPS + 13]]
    if 0 < window < LONGEST:
        batches += [[window + STEPS // 2], [window + 3 * STEPS, window + STEPS]]
    for lengths in batches:
        batch = inputs.shaped([inputs.max_length] * len(lengths))
        rows = [
            np.resize(ids, min(n, model.config.max_position_embeddings))
            for ids, n in zip(batch["input_ids"], lengths, strict=True)
        ]
        with torch.no_grad():
            logits = [model(torch.tensor(row[None]), logits_to_keep=STEPS).logits.numpy() for row in rows]
        ids = np.array([np.pad(row, (max(map(len, rows)) - len(row), 0), constant_values=-1) for row in rows])
        yield {"input_ids": ids.clip(0), MASK: (ids >= 0).astype(np.int64)}, np.concatenate(logits)


def unchecked_window(model: Any) -> list[Finding]:
    window = getattr(model.config, "sliding_window", None) or 0
    if window < LONGEST:
        return []
    message = f"The sliding window of {window:,} tokens is too long to be checked here."
    return [Finding.info("partly-checked", message, "Compare it with the original before you give it that many.")]


def check_steps(session: Any, case: Case, tolerance: float) -> float:
    """Return the largest relative difference when the batch is read piece by piece, or raise a Fault."""
    (batch, expected) = case
    writer = Writer(session)
    total = batch[MASK].shape[1]
    steps = expected.shape[1]
    ends = sorted({max(total - steps - CHUNK, 1), *range(max(total - steps, 1), total + 1)})
    pieces = zip([0, *ends], ends, strict=False)
    last = [writer.read(batch["input_ids"][:, a:b], batch[MASK][:, a:b])[:, -1].copy() for a, b in pieces]
    error = float(np.abs(np.stack(last[-steps:], 1) - expected).max() / np.abs(expected).max(initial=1))
    if not error <= tolerance:
        message = (
            f"With its cache, on a batch of {len(expected)} with length {total}, "
            f"the export is {error:.2g} away from the original."
        )
        raise Fault("output-mismatch", message, "Do not use this export. Leave kv_cache out.")
    return error
