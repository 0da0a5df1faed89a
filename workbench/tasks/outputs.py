"""Models with no answer to mark: they are scored by how far their output is from the original's."""

from typing import Any

import numpy as np

from workbench.measure.intervals import ratio_interval
from workbench.run import Quality
from workbench.tasks.base import Files, Pairs, Scored, Task
from workbench.tasks.config import Config
from workbench.tasks.examples import Examples


class Outputs(Task):
    """Any module with example inputs, or an ONNX graph with no tokenizer beside it."""

    name = "module"
    auto_class = ""
    output = "output"
    reads_meaning = False
    tolerance = 5.0

    def can_score(self, config: Config) -> bool:
        return not config

    def score(self, outputs: Pairs, examples: Examples, files: Files) -> Scored:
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
        return Scored(quality)

    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: Files) -> Any:
        return {"output match": self.score(zip(rows, original, strict=True), asked, files).quality.agreement / 100}


class Encoder(Outputs):
    """A bare encoder. Its last hidden states are exported, and no head is put on."""

    name = "feature-extraction"
    auto_class = "AutoModel"
    output = "last_hidden_state"

    def recognises(self, config: Config) -> bool:
        names = config.get("architectures") or ["Model"]
        return any(name.endswith(("Model", "ForPreTraining")) for name in names)

    def can_score(self, config: Config) -> bool:
        return True

    def trim(self, output: np.ndarray, length: int, key: Any) -> np.ndarray:
        return output[:length]
