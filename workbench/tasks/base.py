"""What a task has to say for itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench.run import Change, Finding, Quality
from workbench.tasks.config import Config, saved_config
from workbench.tasks.examples import Examples

if TYPE_CHECKING:
    import torch

MAX_CHANGES = 500
Pairs = Iterable[tuple[np.ndarray, np.ndarray]]
"""For each row, the run's trimmed output and the original's."""


class Scored(NamedTuple):
    quality: Quality
    changes: Sequence[Change] = ()
    findings: Sequence[Finding] = ()


class Files:
    """The config and the tokenizer that go with an export."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder, saved_config(folder)

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(self.folder / "tokenizer.json"))

    def word(self, token: float) -> str:
        word = self._tokenizer.decode([int(token)], skip_special_tokens=False)
        return word.strip() or repr(word)


class Task(ABC):
    name: str
    aliases: tuple[str, ...] = ()
    auto_class: str
    """The transformers class that loads it."""
    heads: tuple[str, ...] = ()
    """How the names of the classes that were made for it end."""
    output = "logits"
    """The name of the export's output."""
    reads_meaning = True
    """False where any ids will do, so that the model needs no tokenizer."""
    tolerance = 1.0
    """Points. Quantization alone should not lose more than this beyond doubt."""
    by_token = False
    """Whether each token, and not each row, is an answer."""
    longest, most_rows = 4096, 20_000

    sample = "reviews-{}.tsv"
    prompts = ("Text", "")
    """What the text is called, and the second text if there can be one."""
    example = ("The plot is thin, but the cast makes it sing.", "")
    shares = True
    """Whether `describe` gives shares from 0 to 1."""
    text_column, label_column = "", ""
    """Patterns for a header's cells, in lower case and letters only."""
    needs_pair = long_pair = long_labels = False

    def recognises(self, config: Config) -> bool:
        """Whether a checkpoint with this config.json was made for the task."""
        return any(name.endswith(self.heads) for name in config.get("architectures") or ())

    def can_score(self, config: Config) -> bool:
        return True

    def label_names(self, config: Config) -> list[str]:
        return []

    def read_text(self, cell: str) -> str:
        return cell

    def read_labels(self, cells: list[str], texts: list[str], names: list[str], mapping: Mapping[str, str]) -> Any:
        """A label for each cell, or a BadLabel."""
        return None

    def encode(self, tokenizer: Any, examples: Examples, limit: int) -> Any:
        """The tokenizer's rows. Under KEY it may add, for each token, whatever `trim` needs."""
        return tokenizer(examples.texts, examples.pairs, truncation=True, max_length=limit, return_attention_mask=True)

    def result(self, model: Any, result: Any, inputs: dict[str, Any]) -> "torch.Tensor":
        """The one tensor that is exported, from what the model returned."""
        return result[self.output]

    def trim(self, output: np.ndarray, length: int, key: Any) -> np.ndarray:
        """As much of one row's output as scoring needs."""
        return output

    def glance(self, output: np.ndarray, length: int, key: Any) -> np.ndarray:
        """As much of it as `describe` needs."""
        return self.trim(output, length, key)

    @abstractmethod
    def score(self, outputs: Pairs, examples: Examples, files: Files) -> Scored:
        """The outputs come as a stream, in the examples' order."""

    @abstractmethod
    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: Files) -> Any:
        """One example's output as numbers by name, for a person to read."""

    def signal(self, output: "torch.Tensor", mask: "torch.Tensor") -> "torch.Tensor":
        """What pruning should disturb least. By default a random direction for each vector, so that all count."""
        import torch

        signs = torch.randint(2, output.shape, generator=torch.Generator().manual_seed(output.numel())) * 2 - 1
        return output * signs * (mask[..., None] if output.ndim == 3 and output.shape[:-1] == mask.shape else 1)
