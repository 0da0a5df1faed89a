"""Examples that are arrays of one shape, such as pictures. They stay on disk, and are read a batch at a time."""

import json
import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from workbench.core import WorkbenchError
from workbench.inputs.batches import Axes, Batch, FixedShape, Inputs

FILE = "samples.json"
PATCH = 16
"""A picture's length is counted in patches of so many pixels a side, which are a vision transformer's tokens."""
LENGTH_PER_EXAMPLE = 60
"""Calibration takes at least one example for so much length, since one picture's patches are much alike."""


@dataclass(frozen=True)
class Samples(Inputs):
    examples: Any
    """The folder that holds them or, until they are saved, an iterable of each one's arrays by name."""
    count: int
    kinds: dict[str, tuple[list[int], str]]
    """Each input's shape for one example, and the type that it is stored as."""
    batch_size: int | None = None

    @classmethod
    def of(cls, examples: Iterable[Batch], count: int) -> Self:
        """Return inputs that can be saved once. Only one example is in memory at a time."""
        rest = iter(examples)
        first = next(rest)
        kinds = {name: (list(array.shape), array.dtype.name) for name, array in first.items()}
        return cls(chain([first], rest), count, kinds)

    @classmethod
    def load(cls, folder: Path) -> Any:
        return cls(folder, **json.loads((folder / FILE).read_bytes()))

    def save(self, folder: Path) -> None:
        examples = map(self._read, range(self.count)) if isinstance(self.examples, Path) else self.examples
        with ExitStack() as stack:
            files = [stack.enter_context((folder / f"{index}.bin").open("wb")) for index in range(len(self.kinds))]
            for example in examples:
                for file, (name, (shape, kind)) in zip(files, self.kinds.items(), strict=True):
                    if list(example[name].shape) != shape:
                        sizes = f"{tuple(shape)} and {example[name].shape}"
                        raise WorkbenchError(f"The examples' {name} have the shapes {sizes}. Give them one shape.")
                    file.write(example[name].astype(kind).tobytes())
        fields = {name: value for name, value in vars(self).items() if name != "examples"}
        (folder / FILE).write_text(json.dumps(fields))

    def _read(self, row: int) -> Batch:
        example = {}
        for index, (name, (shape, kind)) in enumerate(self.kinds.items()):
            size = math.prod(shape)
            offset = row * size * np.dtype(kind).itemsize
            array = np.fromfile(self.examples / f"{index}.bin", kind, size, offset=offset)
            example[name] = array.reshape(shape).astype(np.float32 if array.dtype.kind == "f" else kind)
        return example

    @property
    def axes(self) -> Axes:
        return {name: {} if self.batch_size else {0: "batch"} for name in self.kinds}

    @property
    def lengths(self) -> list[int]:
        shape, _ = next(iter(self.kinds.values()))
        if len(shape) > 2:  # a picture, with its channels first
            patches = math.prod(shape[1:]) // PATCH**2
            return [max(1, patches)] * self.count
        length = shape[0] if shape else 1
        return [length] * self.count

    def batch(self, indices: Sequence[int]) -> Batch:
        rows = [self._read(row) for row in islice(cycle(indices), self.batch_size or len(indices))]
        return {name: np.stack([row[name] for row in rows]) for name in self.kinds}

    def shaped(self, lengths: Sequence[int]) -> Batch:
        """Return as many examples as there are lengths. Other lengths give other examples."""
        return self.batch([(sum(lengths) + row) % self.count for row in range(len(lengths))])

    def pinned(self, shape: FixedShape, /) -> Self:
        return replace(self, batch_size=shape.batch_size or self.batch_size)

    def head(self, amount: int) -> Self:
        wanted = math.ceil(amount / min(self.lengths[0], LENGTH_PER_EXAMPLE))
        return replace(self, count=min(self.count, wanted))

    def for_fitting(self, amount: int) -> Self:
        wanted = math.ceil(amount / self.lengths[0])
        return replace(self, count=min(self.count, wanted))
