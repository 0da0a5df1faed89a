"""Models with no answer to mark: they are scored by how far their output is from the original's."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from workbench.measure.intervals import ratio_interval
from workbench.run import Change, Quality
from workbench.tasks.base import Config, Task
from workbench.tasks.examples import Examples

if TYPE_CHECKING:
    import torch


class Outputs(Task):
    """Any module with example inputs, or an ONNX graph with no tokenizer beside it."""

    name = "module"
    auto_class = ""
    output = "output"
    reads_meaning = False
    tolerance = 5.0

    def recognises(self, config: Config) -> bool:
        return False

    def can_score(self, config: Config) -> bool:
        return not config

    def score(
        self, outputs: Iterable[tuple[np.ndarray, np.ndarray]], examples: Examples, config: Config
    ) -> tuple[Quality, list[Change]]:
        """100, less the squared error as a percentage of the output's own square."""
        pairs = ((ours.astype(float), theirs.astype(float)) for ours, theirs in outputs)
        errors, sizes = np.array(
            [(np.square(ours - theirs).sum(), np.square(theirs).sum()) for ours, theirs in pairs]
        ).T
        drop, low, high = np.clip(ratio_interval(errors, sizes), 0, 100)
        quality = Quality(
            metric="output match",
            value=None,
            baseline=None,
            agreement=100 - drop,
            drop=drop,
            interval=(low, high),
            rows=len(errors),
            divergence=drop,
        )
        return quality, []

    def describe(self, output: np.ndarray, original: np.ndarray, config: Config) -> dict[str, float]:
        return {"output match": self.score([(output, original)], Examples(texts=[]), config)[0].agreement / 100}

    def signal(self, output: "torch.Tensor", mask: "torch.Tensor") -> "torch.Tensor":
        """A random direction for each vector: over many, every direction counts alike."""
        import torch

        signs = torch.randint(2, output.shape, generator=torch.Generator().manual_seed(output.numel())) * 2 - 1
        return output * signs * (mask[..., None] if output.shape[:-1] == mask.shape else 1)


class Encoder(Outputs):
    """A bare encoder. Its last hidden states are exported, and no head is put on."""

    name = "feature-extraction"
    auto_class = "AutoModel"
    output = "last_hidden_state"

    def recognises(self, config: Config) -> bool:
        names = config.get("architectures") or ["Model"]
        return any(name.endswith(("Model", "ForMaskedLM", "ForPreTraining")) for name in names)

    def can_score(self, config: Config) -> bool:
        return "vocab_size" in config and not config.get("is_encoder_decoder")

    def trim(self, output: np.ndarray, length: int) -> np.ndarray:
        return output[:length]
