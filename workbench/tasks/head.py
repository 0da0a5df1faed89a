"""A task's head: the class that loads the model, and which of its outputs are exported."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from workbench.checkpoints import POOLING, Config, Original, read_config, sentence_files
from workbench.core import Finding, Source
from workbench.scoring import Tensor


class Cut(NamedTuple):
    """One part of a model, as a graph that is cut out of the whole one.

    Both dicts lead from a tensor's name in the whole graph to its name in the part.
    """

    name: str
    file: str
    takes: dict[str, str]
    """The tensors that it may start from. Only those that it needs become its inputs."""
    gives: dict[str, str]


@dataclass(frozen=True)
class Head:
    auto_class: str
    """The transformers class that loads it."""
    classes: tuple[str, ...] = ()
    """The endings of the names of the transformers classes that have this head."""
    output: str = "logits"
    """The name of the export's output."""
    also_gives: tuple[str, ...] = ()
    """The model's own outputs that an ONNX export has as well, if the model gives them, because users read those."""
    per_token: bool = False
    """Whether it answers for each token, and not once for the whole example."""

    predicts_tokens = False
    """Whether it gives a logit for each word of the vocabulary."""
    writes_text = False
    writes_answers = False
    """Whether it is an encoder-decoder, which is scored and timed on the whole answers that it writes."""
    has_parts = False
    """Whether it is used as several graphs, which `cuts` names."""
    follows_steps = False
    """Whether the export carries out the steps that a sentence-transformers folder lists after its transformer."""
    needs_trust = False
    """Whether it is read from a pickle, which the user must trust."""

    def recognises(self, config: Config) -> bool:
        """Return whether a checkpoint with this config was made with this head."""
        return any(name.endswith(self.classes) for name in config.get("architectures") or ())

    def suits(self, config: Config) -> bool:
        """Return whether the task can score a model with this config."""
        return True

    def is_tied(self, config: Config) -> bool:
        """Return whether the last layer shares its weights with the word table."""
        return self.predicts_tokens and bool(config.get("tie_word_embeddings", True))

    def steps(self, config: Config) -> list[Config]:
        """Return the sentence-transformers steps that the export follows."""
        steps = config.get(POOLING, [])
        return steps if len(steps) == 1 else []  # any further step is a pooling

    def write_files(self, model: Source, original: Original, files: Path) -> list[Finding]:
        """Write to `files` what other libraries need to use the export's output, and return notes on it."""
        steps = self.steps(read_config(model.folder))
        if steps:
            sentence_files.write(model, original, steps, files)
        return []

    def cuts(self, tensors: list[str]) -> list[Cut]:
        """Return the parts, given the names of the whole graph's tensors."""
        return []

    def adapt(self, model: Any, folder: Path) -> None:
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
