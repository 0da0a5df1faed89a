"""Tokenized examples, and the batches made of them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.core import Examples
from workbench.inputs.batches import MASK, Axes, Batch, FixedShape, Inputs

Row = dict[str, Any]
FILE = "tokens.json"
ARRAYS = "tokens.npz"
TOKENIZED = ("input_ids", "attention_mask", "token_type_ids")
KEY = "key"
"""In a row, what a task keeps for each token. It is no input of the model's."""
JOINED_LENGTH = USUAL_FIXED_LENGTH = 128


class Passages(NamedTuple):
    """Examples that are read alike: after one prompt, and cut to one length if that is not the model's usual one."""

    examples: Examples
    prompt: str = ""
    length: int | None = None


@dataclass(frozen=True, kw_only=True)
class Tokens(Inputs):
    """A row of token ids for each text."""

    rows: list[Row]
    pad_id: int
    max_length: int
    example_length: int = 11
    second_type: bool = False
    """Whether the model knows a second token type."""
    batch_size: int | None = None
    length: int | None = None
    buckets: tuple[int, ...] = ()
    probe_lengths: tuple[int, ...] = ()
    accepted_length: int | None = None
    vocabulary: int = 0
    special_ids: tuple[int, ...] = ()
    pads_left: bool = False
    """Whether the model reads its answer at the last position, so that rows must be padded on the left."""
    also_left: bool = False
    """Whether the model's own tokenizer pads on the left, so that the export will meet such batches."""
    end_id: int | None = None
    """The token that the model reads its answer at, as BART does. No text is without it."""
    unit = "tokens"

    @classmethod
    def load(cls, folder: Path) -> "Tokens":
        about = json.loads((folder / FILE).read_bytes())
        ends = np.cumsum(about.pop("lengths"))[:-1]
        with np.load(folder / ARRAYS) as arrays:
            columns = {name: np.split(arrays[name], ends) for name in arrays}
        return cls(rows=[dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)], **about)

    def save(self, folder: Path) -> None:
        arrays: dict[str, Any] = {name: np.concatenate([row[name] for row in self.rows]) for name in self.rows[0]}
        np.savez(folder / ARRAYS, **arrays)
        fields = {name: value for name, value in vars(self).items() if name != "rows"}
        (folder / FILE).write_text(json.dumps(fields | {"lengths": self.lengths}))

    @property
    def names(self) -> list[str]:
        return [name for name in self.rows[0] if name != KEY]

    def key(self, index: int) -> Any:
        return self.rows[index].get(KEY)

    def pinned(self, shape: FixedShape) -> "Tokens":
        limit = shape.length or max(shape.buckets, default=self.max_length)
        return replace(
            self,
            rows=[{name: _truncate(ids, limit) for name, ids in row.items()} for row in self.rows],
            batch_size=shape.batch_size or self.batch_size,
            length=shape.length,
            buckets=shape.buckets,
            max_length=limit,
            accepted_length=limit if limit < self.max_length else self.accepted_length,
            example_length=shape.length or min(self.example_length, limit),
        )

    def odd_batches(self) -> list[Batch]:
        """Return a batch of random ids, one whose texts end in the id that pads, and one padded on the left."""
        rng = np.random.default_rng(0)
        batches = [self.example(), self.example()]
        real = batches[0].get("attention_mask", np.ones_like(batches[0]["input_ids"])).astype(bool)
        ordinary = np.setdiff1d(rng.integers(self.vocabulary or 1, size=1000), self.special_ids)
        if len(ordinary):
            batches[0]["input_ids"][real] = rng.choice(ordinary, real.sum())
        for row, ids in zip(real, batches[1]["input_ids"], strict=True):
            ids[np.flatnonzero(row)[-1]] = self.pad_id
        if self.end_id is not None:  # it also stands between the texts of a pair, and may be typed into one
            for batch in batches:
                batch["input_ids"][range(len(real)), real.sum(1) - 1] = self.end_id
            batches[1]["input_ids"][0, 2:4] = self.end_id
        return batches + [replace(self, pads_left=True).example()] * self.also_left

    def fallback_shape(self, batch_size: int, length: int | None) -> tuple[int, int]:
        return batch_size, length or max(self.example_length, min(USUAL_FIXED_LENGTH, self.max_length))

    def compile_lengths(self, timed: int | None) -> tuple[int, ...]:
        """Return the length that is timed and the length of the longest text. Multiples of 8 fill vectors best."""
        lengths = [min(-(-length // 8) * 8, self.max_length) for length in sorted(self.lengths)]
        return timed or lengths[len(lengths) // 2], max(timed or 0, lengths[-1])

    def padding(self, name: str) -> int:
        return self.pad_id if name == "input_ids" else 0

    @property
    def axes(self) -> Axes:
        free = {axis: name for axis, name in enumerate(("batch", "length")) if not (self.batch_size, self.length)[axis]}
        return dict.fromkeys(self.names, free)

    def example(self) -> Batch:
        return self.shaped([self.example_length, max(1, 2 * self.example_length // 3)])

    @property
    def lengths(self) -> list[int]:
        return [len(row["input_ids"]) for row in self.rows]

    def head(self, amount: int) -> "Tokens":
        count = int(np.searchsorted(np.cumsum(self.lengths), amount)) + 1
        return replace(self, rows=self.rows[:count])

    def for_fitting(self, amount: int) -> "Tokens":
        """Join the last sixth of the rows into long ones, or a model fitted on sentences would fail on paragraphs."""
        given = self.head(amount).rows
        start = len(given) - len(given) // 6
        limit = min(self.max_length, JOINED_LENGTH)
        rows = given[: start + 1]
        for row in given[start + 1 :]:
            if len(rows[-1]["input_ids"]) + len(row["input_ids"]) > limit:
                rows.append(row)
            else:
                rows[-1] = {name: np.concatenate([ids[:-1], row[name][1:]]) for name, ids in rows[-1].items()}
        return replace(self, rows=rows)

    def split(self, amount: int) -> tuple["Tokens", "Tokens"]:
        """Keep back the last rows, which pruning is the least likely to have been fitted on."""
        last = replace(self, rows=self.rows[::-1][: max(1, len(self.rows) // 8)]).head(amount)
        return replace(self, rows=self.rows[: -len(last.rows)]), last.for_fitting(amount)

    def made_up(self, amount: int, vectors: Any) -> Iterator[Batch]:
        from workbench.inputs.made_up import batches

        return batches(self.rows, tuple(self.special_ids), self.max_length, amount, vectors)

    def pad(self, rows: Sequence[Row]) -> Batch:
        """Return the rows as one batch, padded to one length, with an attention mask."""
        rows = list(islice(cycle(rows), self.batch_size or len(rows)))
        length = self.length or max(len(row["input_ids"]) for row in rows)
        fill = {name: self.padding(name) for name in self.names}
        batch = {name: np.full((len(rows), length), value, np.int64) for name, value in fill.items()}
        for index, row in enumerate(rows):
            start = (length - len(row["input_ids"])) * self.pads_left
            for name, array in batch.items():
                array[index, start : start + len(row[name])] = row[name]
        return batch

    def batch(self, indices: Sequence[int]) -> Batch:
        return self.pad([self.rows[index] for index in indices])

    def shaped(self, lengths: Sequence[int]) -> Batch:
        """Return a batch with rows of exactly these lengths, filled with the examples' own tokens."""
        words = cycle(token for row in self.rows for token in row["input_ids"][1:-1].tolist() or row["input_ids"])
        first = self.rows[0]["input_ids"]
        rows = []
        for length in np.minimum(lengths, self.max_length).tolist():
            ids = [first[0], *(next(words) for _ in range(length - 2)), first[-1]][:length]
            rows.append({name: [int(name == "attention_mask")] * length for name in self.names} | {"input_ids": ids})
        batch = self.pad(rows)
        if self.second_type and "token_type_ids" in batch:
            batch["token_type_ids"] = second_half(batch.get(MASK, np.ones_like(batch["input_ids"])))
        return batch

    def by_length(self, amount: int = 512) -> list[list[int]]:
        """A model that takes no attention mask, such as FNet, would read padding as text. So it is given none."""
        return super().by_length(amount) if MASK in self.names else self.of_equal_length(amount)


def second_half(mask: np.ndarray) -> np.ndarray:
    """Return token types as for a pair of texts, so that verification notices a dropped or swapped input."""
    return mask * (mask.cumsum(1) > mask.sum(1, keepdims=True) // 2)


def _truncate(values: np.ndarray, length: int) -> np.ndarray:
    return values if len(values) <= length else np.concatenate([values[: length - 1], values[-1:]])


def hides_the_start(example: Batch) -> bool:
    """Return whether a user's attention mask looks like token types, as it does when the two are swapped."""
    mask = example.get("attention_mask")
    types = example.get("token_type_ids")
    if mask is None or mask.ndim != 2 or mask.dtype.kind not in "iub":
        return False
    return bool(not mask.any(1).all() or (types is not None and types[:, 0].all() and not mask[:, 0].any()))


def too_long(example: Batch, config: Any) -> str | None:
    """Return a sentence that says so, if a user's example has more tokens than the model has positions."""
    positions = getattr(config, "max_position_embeddings", None)
    if (
        (positions or 0) > 0
        and "input_ids" in example
        and (length := example["input_ids"].shape[-1]) + 1 >= (positions or 0)
    ):
        return f"The example has {length} tokens, more than the position table of {positions} rows holds."
    return None
