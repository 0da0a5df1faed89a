"""What every task provides."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from workbench.core import Change, Examples, Finding, Quality, Source, WorkbenchError
from workbench.tasks.config import Config, read_config, saved_config
from workbench.tasks.inputs import Batch, FixedShape, Inputs, Runner

if TYPE_CHECKING:
    import torch

Tensor: TypeAlias = "torch.Tensor"  # quoted, so that annotations do not import PyTorch
MAX_CHANGES = 500
MAX_DERIVED = 5000
OutputPairs = Iterable[tuple[np.ndarray, np.ndarray]]
"""For each row, the run's trimmed output and the original's."""


class Scored(NamedTuple):
    quality: Quality
    changes: Sequence[Change] = ()
    findings: Sequence[Finding] = ()
    answers: tuple[Sequence[Any], Sequence[Any], Sequence[Any]] | None = None
    """The run's answers, the original's and the labels, for the user's own metric, where those are not the rows'."""


class ModelFiles:
    """The config and the tokenizer that go with an export."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = saved_config(folder)

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(self.folder / "tokenizer.json"))

    def word(self, token: float) -> str:
        if token < 0:
            return "(cut off)"
        word = self._tokenizer.decode([int(token)], skip_special_tokens=False)
        return word.strip() or repr(word)


class Original(Protocol):
    """The user's model, which is loaded when it is first asked."""

    def example(self) -> Batch:
        """Return the inputs that came with the model, or that its graph declares."""

    def run(self, batch: Batch) -> np.ndarray: ...

    def config(self) -> Config:
        """Return what the model says of its own sizes."""

    def weights(self, layer: str) -> dict[str, np.ndarray]:
        """Return the tensors of one part of a PyTorch model, by name."""


class Task(ABC):
    """A kind of model: how examples become its inputs, and how its outputs become a score."""

    name: str
    aliases: tuple[str, ...] = ()
    inputs: type[Inputs]
    """The kind of inputs that `encode` and `template` return."""
    auto_class: str
    """The transformers class that loads it."""
    heads: tuple[str, ...] = ()
    """The suffixes of the transformers class names that were made for this task."""
    output = "logits"
    """The name of the export's output."""
    also_gives: tuple[str, ...] = ()
    """The model's own outputs that an ONNX export has as well, if the model gives them, because users read those."""
    folder = ""
    """The kind of data that a folder holds for this task, if any. `data.reading.FOLDERS` has a reader for each."""
    tolerance = 1.0
    """The points of quality that quantization alone may lose, beyond the confidence interval."""
    answers_per_row = 1
    """How many answers a row is worth, at least. With more than one, the examples are their own labels."""
    safe_sparsity = {"structured": 0.1, "magnitude": 0.2, "block": 0.05}
    """For each kind of pruning, a sparsity that such models survive. docs/benchmarks.md has the measurements."""
    writes_text = False
    reads_data = True
    """False where the model's own example is all that it is scored on."""
    most_rows = 20_000
    trial_rows = 2400
    """The most rows that a search scores each trial on. It is enough to resolve half a point."""
    sample = "reviews-{}.tsv"
    """The bundled data, with a place for "evaluation" or "calibration"."""
    sample_labels: Set[str] = frozenset()
    """The labels that a model must have for the sample's labels to count."""
    prompts = ("Text", "")
    """What an example's first and second part are called, where it has them."""
    example = ("The plot is thin, but the cast makes it sing.", "")
    shares = True
    """Whether `describe` gives shares from 0 to 1."""
    text_column = ""
    label_column = ""
    """Patterns for a header's cells, in lower case and letters only."""
    needs_pair = long_pair = long_labels = False

    @property
    def cache_key(self) -> str:
        return self.name

    def recognises(self, config: Config) -> bool:
        """Return whether a checkpoint with this config.json was made for the task."""
        return any(name.endswith(self.heads) for name in config.get("architectures") or ())

    def takes(self, config: Config) -> bool:
        """Return whether such a model takes this task's kind of input."""
        return True

    def can_score(self, config: Config) -> bool:
        return True

    def follows_steps(self) -> bool:
        """Return whether the export carries out the steps that a sentence-transformers folder lists."""
        return False

    def checks(self) -> list[tuple[str, str | None]]:
        """Return the raw examples on which the saved folder is compared with the checkpoint: a text and any second."""
        return []

    def fits_graph(self, model: Source, inputs: Mapping[str, tuple[str, bool]], output: str) -> bool:
        """Return whether it can score an ONNX file. Each input has its type, and whether all its axes are open."""
        return False

    def has_tied_head(self, config: Config) -> bool:
        """Return whether the model's last layer shares its weights with its embeddings."""
        return False

    def label_names(self, config: Config) -> list[str]:
        return []

    def sample_file(self, role: str) -> str:
        return self.sample.format(role)

    def for_scoring(self, examples: Examples, limit: int) -> tuple[Examples, list[str]]:
        """Return the data as it is scored, in at most `limit` rows, with notes on what was added or left out."""
        return examples, []

    def for_calibration(self, examples: Examples) -> Examples:
        """Return what may be fitted on, of data that is also scored: no label, and no query."""
        return examples.model_copy(update={"labels": None, "ids": None, "queries": []}).shuffled(
            min(MAX_DERIVED, self.most_rows)
        )

    def tolerated(self, quality: Quality) -> float:
        """Return the drop from which a run is said to lose quality."""
        return self.tolerance * quality.point

    def read_text(self, cell: str) -> str:
        return cell

    def read_labels(self, cells: list[str], texts: list[str], names: list[str], mapping: Mapping[str, str]) -> Any:
        """Return a label for each cell, or raise BadLabel."""
        return None

    @abstractmethod
    def encode(self, model: Source, examples: Examples) -> tuple[Inputs, list[Finding]]:
        """Return the examples as the model's inputs, with notes on what was changed."""

    def template(self, model: Source, original: Original, files: Path) -> tuple[Inputs, list[Finding]]:
        """Return inputs to build batches of any shape from, and write to `files` what goes with every export."""
        (files / "config.json").write_text(json.dumps(read_config(model.folder), indent=2))
        return self.encode(model, Examples(texts=[self.example[0]]))

    def adapt(self, model: Any, folder: Path) -> None:  # noqa: B027 - most tasks have nothing to add
        """Add to a loaded PyTorch model whatever `result` needs."""

    def result(self, model: Any, result: Any, inputs: dict[str, Any]) -> Tensor:
        """Return the one tensor that is exported, from what the model returned."""
        return result[self.output]

    def further_outputs(self, result: Any) -> dict[str, Tensor]:
        """Return the tensors that an ONNX export gives after the first, by name."""
        return {name: result[name] for name in self.also_gives if result.get(name) is not None}

    def output_axes(self, free: dict[int, str], rank: int) -> dict[int, str]:
        """Return the output's axes that vary, given those of the first input."""
        return {axis: name for axis, name in free.items() if axis < rank - 1}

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
            yield np.concatenate([ours, self.unread(theirs[len(ours) :], files)]) if was_cut else ours, theirs

    @abstractmethod
    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        """Return the run's quality. The outputs come as a stream, in the examples' order."""

    def question(self, text: str, pair: str | None) -> Examples:
        """Return what the user typed as one example, or say what is missing."""
        if not (text.strip() and ((pair or "").strip() or not self.needs_pair)):
            raise WorkbenchError(f"Give the {' and the '.join(self.prompts[: 1 + self.needs_pair]).lower()}.")
        return Examples(texts=[text], pairs=[pair] if pair and self.prompts[1] else None)

    def ask(self, run: Runner, model: Source, asked: Examples, shape: FixedShape, example: Batch) -> list[np.ndarray]:
        """Return a model's outputs for a question, ready for `describe`. `example` is what it was exported with."""
        inputs = self.encode(model, asked)[0].pinned(shape)
        rows = enumerate(inputs.lengths)
        return [self.trim_for_display(run(inputs.batch([i]))[0], length, inputs.key(i)) for i, length in rows]

    @abstractmethod
    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        """Return one example's output as numbers by name, for a person to read."""

    def pruning_signal(self, output: Tensor, mask: Tensor) -> Tensor:
        """Return what pruning should disturb least: by default each vector along a random direction, so all count."""
        import torch

        signs = torch.randint(2, output.shape, generator=torch.Generator().manual_seed(output.numel())) * 2 - 1
        return output * signs * (mask[..., None] if output.ndim == 3 and output.shape[:-1] == mask.shape else 1)

    def distance(self, ours: Tensor, theirs: Tensor, mask: Tensor) -> Tensor:
        """Return what distillation makes small: by default the mean squared difference of the outputs."""
        squares = (ours - theirs).square()
        return (squares[mask] if squares.ndim == 3 else squares).mean()


def kl_divergence(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return the Kullback-Leibler divergence between the probabilities that logits give along their last axis."""
    wanted = theirs.log_softmax(-1)
    return (wanted.exp() * (wanted - ours.log_softmax(-1))).sum(-1)
