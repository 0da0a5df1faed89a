"""Chooses the one small batch that the layers are compared on, so that memory and time do not grow with the data."""

from collections.abc import Sequence
from itertools import chain, zip_longest

import numpy as np
from tokenizers import Tokenizer

from workbench.debugger.distance import Ruler
from workbench.inputs import MASK, Batch, FixedShape, Inputs, shape_of

LENGTH = 256
"""The most that the batch's rows add up to, with their padding."""
LONGEST_TEXT = 128
FEWEST_ROWS = 2
MOST_ROWS = 16


def telling_batch(inputs: Inputs, furthest: Sequence[int]) -> Batch:
    """Return the rows that go most wrong, in turn with ordinary ones. Some row has padding, to test the mask."""
    if inputs.unit == "tokens" and not inputs.length and inputs.max_length > LONGEST_TEXT:
        inputs = inputs.pinned(FixedShape(buckets=(LONGEST_TEXT,)))
    ordinary = range(min(len(inputs.lengths), MOST_ROWS))
    in_turn = dict.fromkeys(row for row in chain(*zip_longest(furthest, ordinary)) if row is not None)
    takes_padding = MASK in inputs.axes
    lengths = inputs.lengths
    rows: list[int] = []
    for row in in_turn:
        longest = inputs.length or max(lengths[each] for each in (*rows, row))
        fits = (len(rows) + 1) * longest <= LENGTH or len(rows) < FEWEST_ROWS
        is_alike = takes_padding or not rows or lengths[row] == lengths[rows[0]]
        if fits and is_alike and len(rows) < (inputs.batch_size or MOST_ROWS):
            rows.append(row)
    return _with_padding(inputs.batch(rows))


def _with_padding(batch: Batch) -> Batch:
    if MASK not in batch or batch[MASK].ndim != 2 or not batch[MASK].all() or min(shape_of(batch)) < 2:
        return batch
    mask = batch[MASK].copy()
    mask[-1, (mask.shape[1] + 1) // 2 :] = 0
    return batch | {MASK: mask}


def words_of(batch: Batch, tokenizer: Tokenizer | None) -> list[list[str]]:
    """Return each row's real tokens as text, or as their positions where there is no tokenizer."""
    real = Ruler.of(batch).real
    if real is None:
        return []
    if tokenizer is None or "input_ids" not in batch:
        return [[str(position) for position in np.flatnonzero(row)] for row in real]
    ids = [row[is_real].tolist() for row, is_real in zip(batch["input_ids"], real, strict=True)]
    return [[tokenizer.decode([token], skip_special_tokens=False).strip() for token in row] for row in ids]
