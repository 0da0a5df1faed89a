"""Scores the order that a model puts examples in."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.checkpoints import ModelFiles
from workbench.core import Examples, Quality
from workbench.inputs import labels
from workbench.scoring import retrieval
from workbench.scoring.scorer import OutputPairs, Scored, Scorer
from workbench.scoring.summary import RowScore, bootstrap_interval, summarise


def spearman(rows: np.ndarray) -> float:
    """Return the Spearman correlation of two columns, times 100. It is 0 if a column is constant."""
    from scipy.stats import rankdata

    mean_rank = (len(rows) + 1) / 2
    first, second = rankdata(rows, axis=0).T - mean_rank
    return 100 * cosine(first, second)


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    a = a.astype(float)
    b = b.astype(float)
    norms = max(np.linalg.norm(a) * np.linalg.norm(b), np.float64(1e-30))
    return float(np.clip(a @ b / norms, -1, 1))


class Ranking(Scorer):
    """Its labels are scores, and what counts is the order that they put the examples in."""

    shares = False
    label_column = r"(gold|similarity|relevance|relatedness)?(score|label|rating|target|similarity|relevance)s?|y"

    def read_labels(self, cells: list[str], texts: list[str], names: list[str], mapping: Mapping[str, str]) -> Any:
        return labels.scores([mapping.get(cell, cell) for cell in cells])

    def tolerated(self, quality: Quality) -> float:
        is_overlap = quality.metric == retrieval.OVERLAP
        return retrieval.TOLERATED_OVERLAP if is_overlap else super().tolerated(quality)


class Scores(Ranking):
    """The model gives one score for a text or a pair, as a reranker does."""

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        """Score the outputs. Without queries, agreement is their rank correlation with the original's scores."""
        if examples.queries:
            return retrieval.score(retrieval.rerank(outputs, examples.queries), examples)
        scores = np.array([(ours[0], theirs[0]) for ours, theirs in outputs], float)
        our_scores, their_scores = scores.T
        distances = 50 * np.square(our_scores - their_scores) / max(their_scores.var(), 1e-12)
        given = examples.labels or [0] * len(scores)
        marks = (
            RowScore(ours=(ours, label), theirs=(theirs, label), same=1, out_of=1, divergence=distance)
            for ours, theirs, label, distance in zip(our_scores, their_scores, given, distances, strict=True)
        )
        metrics: Any = {"Spearman": spearman} if examples.labels else {}
        quality = summarise(marks, metrics, "Spearman to the original").quality
        update: dict[str, Any] = {"agreement": max(0, spearman(scores)) if len(scores) > 1 else 100}
        if not examples.labels and len(scores) > 1:
            update["drop"] = 100 - update["agreement"]
            update["interval"] = bootstrap_interval(lambda rows: 100 - spearman(scores[rows]), len(scores))
        return Scored(quality.model_copy(update=update | {"changed": None}))

    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        return {"score": float(rows[0][0])}
