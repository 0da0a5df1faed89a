"""The examples that a model is scored or calibrated on."""

import os
import random
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from workbench.core.errors import WorkbenchError
from workbench.core.folders import opened
from workbench.core.record import Record

SUFFIX = ".examples.json"


def well_formed(text: str) -> str:
    """Return the text with U+FFFD for each lone surrogate (half an emoji), which no tokenizer or file accepts."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


Text = Annotated[str, AfterValidator(well_formed)]


class Query(Record):
    """A search in a collection of documents."""

    text: Text
    judged: dict[str, int] = {}
    """The grade of each relevant document, by its id. It is empty where nobody has judged."""
    candidates: list[str] = []
    """The documents that a reranker is to put in order."""
    source: str | None = None
    """The document that the query was cut from, which does not count as a result."""


class Examples(Record):
    texts: list[Text]
    pairs: list[Text] | None = None
    labels: list[Any] | None = None
    """Class ids, scores, or for each example its right answers or its words' tags."""
    ids: list[str] | None = Field(default=None, exclude_if=lambda ids: ids is None)
    """Set where the texts are the documents of a collection."""
    queries: list[Query] = Field(default=[], exclude_if=lambda queries: not queries)
    folder: Path | None = Field(default=None, exclude_if=lambda folder: folder is None)
    """Set where the texts are the names of files in this folder or zip, such as pictures."""
    checksums: list[int] | None = Field(default=None, exclude_if=lambda checksums: checksums is None)
    """The CRC-32 of each of those files."""

    @property
    def labelled(self) -> bool:
        return self.labels is not None or any(query.judged for query in self.queries)

    @classmethod
    def load(cls, path: Path) -> "Examples":
        """Return the examples in a file. A folder that it names by a relative path is found from the file's own."""
        examples = cls.model_validate_json(path.read_bytes())
        if examples.folder is None:
            return examples
        return examples.model_copy(update={"folder": Path(os.path.normpath(path.parent.resolve() / examples.folder))})

    def shown(self, index: int) -> str:
        return " | ".join(column[index][:1000] for column in (self.texts, self.pairs) if column)

    def files(self) -> Iterator[tuple[str, bytes]]:
        """Yield the name and the content of each example's file."""
        assert self.folder and self.checksums
        if not self.folder.exists():
            raise WorkbenchError(f"{self.folder} is no longer there. Give its files as data, and run again.")
        with opened(self.folder) as folder:
            for name, checksum in zip(self.texts, self.checksums, strict=True):
                content = folder.files[name].read_bytes() if name in folder.files else None
                if content is None or zlib.crc32(content) != checksum:
                    raise WorkbenchError(
                        f"{name} in {self.folder} has changed since it was read. Run the recipe again."
                    )
                yield name, content

    def take(self, indices: Sequence[int]) -> "Examples":
        columns = {name: x and [x[i] for i in indices] for name, x in self if name not in ("queries", "folder")}
        return self.model_copy(update=columns)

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
