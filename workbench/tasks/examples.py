"""The examples that a model is scored or calibrated on."""

import random
from collections.abc import Sequence
from pathlib import Path

from workbench.run import Record

SUFFIX = ".examples.json"


class Examples(Record):
    texts: list[str]
    pairs: list[str] | None = None
    labels: list[int] | None = None

    @classmethod
    def load(cls, path: Path) -> "Examples":
        return cls.model_validate_json(path.read_bytes())

    def take(self, indices: Sequence[int]) -> "Examples":
        return Examples(**{name: column and [column[i] for i in indices] for name, column in self})

    def shuffled(self, limit: int) -> "Examples":
        """At most `limit` rows in a seeded random order, since files often come sorted by label."""
        return self.take(random.Random(0).sample(range(len(self.texts)), min(limit, len(self.texts))))
