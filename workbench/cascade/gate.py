"""Decides which texts the student may answer.

A small model can be sure and wrong on text unlike what it was trained on. So a text must first look familiar: no
longer than the calibration texts, and made of words that are about as common in them. Of the familiar texts, the
student answers those for which its two best labels are furthest apart.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

FAMILIAR = 0.98
"""The share of the calibration texts that count as familiar by their words, and likewise by their length."""
UNFAMILIAR = -1.0
"""The confidence of a text that is not familiar. Every other text's is 0 or more."""


class Gate(NamedTuple):
    surprisal: np.ndarray
    """For each word, minus the logarithm of its frequency in the calibration text."""
    most_surprisal: float
    """The highest mean surprisal of a familiar text's words."""
    longest: int

    def confidence(self, ids: np.ndarray, logits: np.ndarray) -> float:
        """Return the margin between the student's two best labels, if the text is familiar."""
        if len(ids) > self.longest or self.surprisal[ids].mean() > self.most_surprisal:
            return UNFAMILIAR
        second, best = np.sort(logits)[-2:]
        return float(best - second)


def fit(
    training: Sequence[np.ndarray], held_out: Sequence[np.ndarray], vocabulary: int, special: Sequence[int]
) -> Gate:
    """Count the words of some texts, and see how surprising others of the same kind then are."""
    counts = np.bincount(np.concatenate(training), minlength=vocabulary).astype(float)
    for token in special:
        if not all(token in ids for ids in training):  # it stands for an unknown word, however often it was seen
            counts[token] = 0
    counts += 0.5  # so that no word is impossible
    surprisal = -np.log(counts / counts.sum()).astype(np.float32)
    by_text = [surprisal[ids].mean() for ids in held_out]
    lengths = [len(ids) for ids in training]
    return Gate(surprisal, float(np.quantile(by_text, FAMILIAR)), int(np.quantile(lengths, FAMILIAR)))


def threshold(confidences: Sequence[float], share: float) -> float:
    """Return the confidence that this share of the texts exceed. No threshold lets an unfamiliar text through."""
    if share == 0:
        return np.inf
    return max(0.0, float(np.quantile(confidences, 1 - share)))
