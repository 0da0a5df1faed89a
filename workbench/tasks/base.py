"""What a task has to say for itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.run import Change, Quality
from workbench.tasks.examples import Examples

if TYPE_CHECKING:
    import torch

Config = dict[str, Any]


class Task(ABC):
    name: str
    auto_class: str
    """The transformers class that loads it."""
    output: str
    """The field of the model's output that is exported."""
    reads_meaning = True
    """False where any ids will do, so that the model needs no tokenizer."""
    tolerance = 1.0
    """Points. Quantization alone should not lose more than this beyond doubt."""

    @abstractmethod
    def recognises(self, config: Config) -> bool:
        """Whether a checkpoint with this config.json was made for the task."""

    def can_score(self, config: Config) -> bool:
        return True

    def label_names(self, config: Config) -> list[str] | None:
        return None

    def trim(self, output: np.ndarray, length: int) -> np.ndarray:
        """One example's output, without what belongs to padding."""
        return output

    @abstractmethod
    def score(
        self, outputs: Iterable[tuple[np.ndarray, np.ndarray]], examples: Examples, config: Config
    ) -> tuple[Quality, list[Change]]:
        """Score a stream of (the run's output, the original's), one pair for each example."""

    @abstractmethod
    def describe(self, output: np.ndarray, original: np.ndarray, config: Config) -> dict[str, float]:
        """One example's output as named shares from 0 to 1, for a person to read."""

    @abstractmethod
    def signal(self, output: "torch.Tensor", mask: "torch.Tensor") -> "torch.Tensor":
        """The number for each example that pruning should disturb least."""
