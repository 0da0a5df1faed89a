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
        errors = []
        sizes = []
        for ours, theirs in outputs:
            expected = theirs.astype(float)
            errors.append(np.square(ours.astype(float) - expected).sum())
            sizes.append(np.square(expected).sum())
        drop, low, high = np.clip(ratio_interval(np.array(errors), np.array(sizes)), 0, 100)
        quality = Quality(
            metric="output match",
            value=None,
            baseline=None,
            rows=len(errors),
            agreement=100 - drop,
            drop=drop,
            interval=(low, high),
            divergence=drop,
        )
        return Scored(quality)

    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        scored = self.score(zip(rows, original, strict=True), asked, files)
        return {"output match": scored.quality.agreement / 100}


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
        ours, theirs = next(rest)
        classes = len(theirs) if theirs.ndim == 1 else 0
        outputs = chain([(ours, theirs)], rest)
        labels = examples.labels
        if classes > 1 and labels and all(type(label) is int and 0 <= label < classes for label in labels):
            files.config = {"id2label": {index: str(index) for index in range(classes)}}
            return Classes().score(outputs, examples, files)
        message = "The labels are not classes of the output, so only a metric of your own reads them."
        findings = [Finding.info("data", message)] if examples.labelled else []
        return super().score(outputs, examples, files)._replace(findings=findings)
