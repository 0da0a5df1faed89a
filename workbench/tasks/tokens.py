"""Tokenized examples, and the batches made of them."""

import json
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from workbench.run import Record

Batch = dict[str, np.ndarray]
Row = dict[str, Any]
FILE, ARRAYS = "tokens.json", "tokens.npz"
KEY = "key"
"""In a row, what a task keeps for each token. It is no input of the model's."""
Axes = dict[str, dict[int, str]]
JOINED_LENGTH = 128


class Tokens(Record):
    rows: list[Row]
    pad_id: int
    max_length: int
    example_length: int = 11
    second_type: bool = False
    """Whether the model knows a second token type."""
    batch_size: int | None = None
    length: int | None = None
    """With the batch size, set for an export of fixed shape: every batch is then filled up to it."""
    buckets: tuple[int, ...] = ()
    """The lengths that an export pads to by itself."""

    @classmethod
    def load(cls, folder: Path) -> "Tokens":
        about = json.loads((folder / FILE).read_bytes())
        with np.load(folder / ARRAYS) as arrays:
            columns = {name: np.split(arrays[name], np.cumsum(about["lengths"])[:-1]) for name in arrays}
        return cls(rows=[dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)], **about)

    def save(self, folder: Path) -> None:
        arrays: dict[str, Any] = {name: np.concatenate([row[name] for row in self.rows]) for name in self.rows[0]}
        np.savez(folder / ARRAYS, **arrays)
        (folder / FILE).write_text(json.dumps(self.model_dump(exclude={"rows"}) | {"lengths": self.lengths}))

    @property
    def names(self) -> list[str]:
        return [name for name in self.rows[0] if name != KEY]

    def key(self, index: int) -> Any:
        return self.rows[index].get(KEY)

    def pinned(self, batch_size: int | None, length: int | None, buckets: tuple[int, ...] = ()) -> "Tokens":
        limit = length or max(buckets, default=self.max_length)
        rows = [{name: _cut(ids, limit) for name, ids in row.items()} for row in self.rows]
        shape = {"batch_size": batch_size or self.batch_size, "length": length, "buckets": buckets}
        lengths = {"max_length": limit, "example_length": length or min(self.example_length, limit)}
        return self.model_copy(update={"rows": rows} | shape | lengths)

    @property
    def axes(self) -> Axes:
        """Those that an export leaves open."""
        free = {axis: name for axis, name in enumerate(("batch", "length")) if not (self.batch_size, self.length)[axis]}
        return dict.fromkeys(self.names, free)

    def example(self) -> Batch:
        """What models are exported with."""
        return self.shaped([self.example_length, max(1, 2 * self.example_length // 3)])

    @property
    def lengths(self) -> list[int]:
        return [len(row["input_ids"]) for row in self.rows]

    def head(self, tokens: int) -> "Tokens":
        """The first rows, as many as hold this many tokens."""
        count = int(np.searchsorted(np.cumsum(self.lengths), tokens)) + 1
        return self.model_copy(update={"rows": self.rows[:count]})

    def with_long_rows(self) -> "Tokens":
        """The last sixth of the rows joined into long ones, or a model fitted on sentences would fail on paragraphs."""
        start, limit = len(self.rows) - len(self.rows) // 6, min(self.max_length, JOINED_LENGTH)
        rows = self.rows[: start + 1]
        for row in self.rows[start + 1 :]:
            if len(rows[-1]["input_ids"]) + len(row["input_ids"]) > limit:
                rows.append(row)
            else:
                rows[-1] = {name: np.concatenate([ids[:-1], row[name][1:]]) for name, ids in rows[-1].items()}
        return self.model_copy(update={"rows": rows})

    def pad(self, rows: Sequence[Row]) -> Batch:
        """On the right, with an attention mask."""
        rows = list(islice(cycle(rows), self.batch_size or len(rows)))
        length = self.length or max(len(row["input_ids"]) for row in rows)
        fill = {name: self.pad_id if name == "input_ids" else 0 for name in self.names}
        return {
            name: np.array([[*row[name], *[value] * (length - len(row[name]))] for row in rows], dtype=np.int64)
            for name, value in fill.items()
        }

    def in_order(self, size: int) -> list[range]:
        size = self.batch_size or size
        return [range(start, min(start + size, len(self.rows))) for start in range(0, len(self.rows), size)]

    def by_length(self, tokens: int = 512) -> list[list[int]]:
        """Groups of rows of like length, each of about this many tokens, so that little is spent on padding."""
        if self.batch_size:
            return [list(group) for group in self.in_order(self.batch_size)]
        lengths = [self.length or length for length in self.lengths]
        groups: list[list[int]] = [[]]
        for index in sorted(range(len(lengths)), key=lengths.__getitem__):
            if groups[-1] and (len(groups[-1]) + 1) * lengths[index] > tokens:
                groups.append([])
            groups[-1].append(index)
        return groups

    def batch(self, indices: Sequence[int]) -> Batch:
        return self.pad([self.rows[index] for index in indices])

    def shaped(self, lengths: Sequence[int]) -> Batch:
        """A batch with rows of exactly these lengths, filled with the examples' own tokens."""
        words = self._words()
        rows = []
        for length in np.minimum(lengths, self.max_length).tolist():
            first = self.rows[0]["input_ids"]
            ids = [first[0], *(next(words) for _ in range(length - 2)), first[-1]][:length]
            rows.append({name: [int(name == "attention_mask")] * length for name in self.names} | {"input_ids": ids})
        batch = self.pad(rows)
        if self.second_type and "token_type_ids" in batch:
            batch["token_type_ids"] = second_half(batch["attention_mask"])
        return batch

    def _words(self) -> Iterator[int]:
        while True:
            for row in self.rows:
                yield from row["input_ids"][1:-1].tolist() or row["input_ids"]


def second_half(mask: np.ndarray) -> np.ndarray:
    """Token types as for a pair, so that a dropped or swapped input shows."""
    return mask * (mask.cumsum(1) > mask.sum(1, keepdims=True) // 2)


def shape_of(batch: Batch) -> tuple[int, int]:
    """The batch size and the length, going by the first input."""
    rows, length, *_ = (*next(iter(batch.values())).shape, 1, 1)
    return rows, length


def _cut(values: np.ndarray, length: int) -> np.ndarray:
    return values if len(values) <= length else np.concatenate([values[: length - 1], values[-1:]])
