"""The examples that a model is scored or calibrated on."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from workbench.core.record import Record

SUFFIX = ".examples.json"


def well_formed(text: str) -> str:
    """Return the text with U+FFFD for each lone surrogate (half an emoji), which no tokenizer or file accepts."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Examples(Record):
    texts: list[Annotated[str, AfterValidator(well_formed)]]
    pairs: list[Annotated[str, AfterValidator(well_formed)]] | None = None
    labels: list[Any] | None = None
    """Class ids, scores, or for each example its right answers or its words' tags."""

    @classmethod
    def load(cls, path: Path) -> "Examples":
        return cls.model_validate_json(path.read_bytes())

    def shown(self, index: int) -> str:
        return " | ".join(column[index][:1000] for column in (self.texts, self.pairs) if column)

    def take(self, indices: Sequence[int]) -> "Examples":
        return Examples(**{name: column and [column[i] for i in indices] for name, column in self})

    def shuffled(self, limit: int) -> "Examples":
        """Return at most `limit` rows in a seeded random order, since files often come sorted by label."""
        return self.take(random.Random(0).sample(range(len(self.texts)), min(limit, len(self.texts))))


class ExamplesFile(Record):
    """Examples on disk, in a file that is named for its content. Stages are given this, and load it themselves."""

    path: Path

    @property
    def cache_key(self) -> str:
        return self.path.name

    def load(self) -> Examples:
        return Examples.load(self.path)
