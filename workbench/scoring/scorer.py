"""What every scorer provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from workbench.checkpoints import Config, ModelFiles
from workbench.core import Change, Examples, Finding, Quality

if TYPE_CHECKING:
    import torch

Tensor: TypeAlias = "torch.Tensor"  # quoted, so that annotations do not import PyTorch
MAX_CHANGES = 500
OutputPairs = Iterable[tuple[np.ndarray, np.ndarray]]
"""For each row, the run's trimmed output and the original's."""


class Scored(NamedTuple):
    quality: Quality
    changes: Sequence[Change] = ()
    findings: Sequence[Finding] = ()
    answers: tuple[Sequence[Any], Sequence[Any], Sequence[Any]] | None = None
    """The run's answers, the original's and the labels, for the user's own metric, where those are not the rows'."""


class Scorer(ABC):
    """Turns a model's outputs into answers and a score. Only `score` and `describe` must be written."""

    label_column = ""
    """A pattern for the header of the column of labels, in lower case and letters only. With none, it needs none."""
    long_labels = False
    """Whether a label may be as long as a text."""
    maps_labels = False
    """Whether the user can map a table's labels to the model's."""
    tolerance = 1.0
    """The points of quality that quantization alone may lose, beyond the confidence interval."""
    labels_itself = False
    """Whether the examples are their own labels, as text is for a language model."""
    rows_for_pair = 1
    """How many outputs `score` is given for an example that has two texts."""
    scores_part_way = True
    """Whether the first rows alone give a fair, provisional figure."""
    shares = True
    """Whether `describe` gives shares from 0 to 1."""

    def label_names(self, config: Config) -> list[str]:
        return []

    def read_labels(self, cells: list[str], texts: list[str], names: list[str], mapping: Mapping[str, str]) -> Any:
        """Return a label for each cell, or raise BadLabel."""
        return None

    def tolerated(self, quality: Quality) -> float:
        """Return the drop from which a run is said to lose quality."""
        return self.tolerance * quality.point

    def trim(self, output: np.ndarray, length: int, key: Any) -> np.ndarray:
        """Return as much of one row's output as `score` needs."""
        return output

    def trim_beside(self, output: np.ndarray, length: int, key: Any, theirs: Callable[[], np.ndarray]) -> np.ndarray:
        """Trim a run's output. `theirs` gives what was kept of the original's, should that decide what to keep."""
        return self.trim(output, length, key)

    def trim_for_display(self, output: np.ndarray, length: int, key: Any) -> np.ndarray:
        """Return as much of one row's output as `describe` needs."""
        return self.trim(output, length, key)

    def unread(self, theirs: np.ndarray, files: ModelFiles) -> np.ndarray:
        """Return what stands for no answer at the positions that a fixed length cut off, given the original's there."""
        return theirs[:0]

    def completed(self, outputs: OutputPairs, files: ModelFiles) -> OutputPairs:
        """Make each of the run's outputs as long as the original's, which read the whole text."""
        for ours, theirs in outputs:
            was_cut = ours.ndim > 1 and len(ours) < len(theirs)
            if was_cut:
                missing = self.unread(theirs[len(ours) :], files)
                ours = np.concatenate([ours, missing])
            yield ours, theirs

    @abstractmethod
    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        """Return the run's quality. The outputs come as a stream, in the examples' order."""

    @abstractmethod
    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        """Return one example's output as numbers by name, for a person to read."""

    def pruning_signal(self, output: Tensor, mask: Tensor) -> Tensor:
        """Return what pruning should disturb least: by default each vector along a random direction, so all count."""
        import torch

        generator = torch.Generator().manual_seed(output.numel())
        signs = torch.randint(2, output.shape, generator=generator) * 2 - 1
        by_token = output.ndim == 3 and output.shape[:-1] == mask.shape
        return output * signs * mask[..., None] if by_token else output * signs

    def distance(self, ours: Tensor, theirs: Tensor, mask: Tensor) -> Tensor:
        """Return what distillation makes small: by default the mean squared difference of the outputs."""
        squares = (ours - theirs).square()
        return (squares[mask] if squares.ndim == 3 else squares).mean()


def kl_divergence(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return the Kullback-Leibler divergence between the probabilities that logits give along their last axis."""
    wanted = theirs.log_softmax(-1)
    return (wanted.exp() * (wanted - ours.log_softmax(-1))).sum(-1)
