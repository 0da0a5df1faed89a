"""Scores a model with no answer to mark, by how far its output is from the original's."""

from itertools import chain
from typing import Any

import numpy as np

from workbench.checkpoints import ModelFiles
from workbench.core import Examples, Finding, Quality
from workbench.scoring.classes import Classes
from workbench.scoring.scorer import OutputPairs, Scored, Scorer
from workbench.scoring.summary import ratio_interval


class OutputMatch(Scorer):
    tolerance = 5.0

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        """Score the outputs as 100 minus the squared error, taken as a percentage of the original's sum of squares."""
        pairs = ((ours.astype(float), theirs.astype(float)) for ours, theirs in outputs)
        squares = [(np.square(ours - theirs).sum(), np.square(theirs).sum()) for ours, theirs in pairs]
        errors, sizes = np.array(squares).T
        drop, low, high = np.clip(ratio_interval(errors, sizes), 0, 100)
        figures: dict[str, Any] = {"agreement": 100 - drop, "drop": drop, "interval": (low, high), "divergence": drop}
        return Scored(Quality(metric="output match", value=None, baseline=None, rows=len(errors), **figures))

    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        return {"output match": self.score(zip(rows, original, strict=True), asked, files).quality.agreement / 100}


class TokenMatch(OutputMatch):
    """The model gives a vector for each token, and those of the padding do not count."""

    def trim(self, output: np.ndarray, length: int, key: Any) -> np.ndarray:
        return output[:length]

    def unread(self, theirs: np.ndarray, files: ModelFiles) -> np.ndarray:
        return np.zeros_like(theirs)


class ClassesOrMatch(OutputMatch):
    """Any module's output, on data that may have classes."""

    def tolerated(self, quality: Quality) -> float:
        return Classes.tolerance if quality.metric == "accuracy" else super().tolerated(quality)

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        """Give the accuracy where each example has a class and a row of logits, and otherwise the output match."""
        rest = iter(outputs)
        first = next(rest)
        classes = len(first[1]) if first[1].ndim == 1 else 0
        outputs = chain([first], rest)
        if classes > 1 and examples.labels and all(type(x) is int and 0 <= x < classes for x in examples.labels):
            files.config = {"id2label": {index: str(index) for index in range(classes)}}
            return Classes().score(outputs, examples, files)
        note = Finding.info(
            "data", "The labels are not classes of the output, so only a metric of your own reads them."
        )
        return super().score(outputs, examples, files)._replace(findings=[note] if examples.labelled else [])
