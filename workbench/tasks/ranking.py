"""The tasks that put examples in order, and the first of them: a score for a text or a pair, as a reranker gives."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.core import Examples, Quality
from workbench.tasks import collection, labels, retrieval
from workbench.tasks.base import ModelFiles, OutputPairs, Scored
from workbench.tasks.config import Config, gives_scores, label_names
from workbench.tasks.scoring import RowScore, bootstrap_interval, summarise
from workbench.tasks.text import TextTask
from workbench.tasks.tokens import Passages


def spearman(rows: np.ndarray) -> float:
    """Return the Spearman correlation of two columns, times 100. It is 0 if a column is constant."""
    from scipy.stats import rankdata

    first, second = rankdata(rows, axis=0).T - (len(rows) + 1) / 2
    return 100 * cosine(first, second)


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    a = a.astype(float)
    b = b.astype(float)
    return float(np.clip(a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), np.float64(1e-30)), -1, 1))


class Ranking(TextTask):
    prompts = ("Text", "Second text")
    shares = False
    folder = "collection"
    label_column = r"(gold|similarity|relevance|relatedness)?(score|label|rating|target|similarity|relevance)s?|y"

    def read_labels(self, cells: list[str], texts: list[str], names: list[str], mapping: Mapping[str, str]) -> Any:
        return labels.scores([mapping.get(cell, cell) for cell in cells])

    def tolerated(self, quality: Quality) -> float:
        is_overlap = quality.metric == retrieval.OVERLAP
        return retrieval.TOLERATED_OVERLAP if is_overlap else super().tolerated(quality)


class Regression(Ranking):
    name = "regression"
    aliases: tuple[str, ...] = ("reranking", "text-ranking", "rerank")
    auto_class = "AutoModelForSequenceClassification"
    heads = ("ForSequenceClassification",)
    sample = "passages-{}.jsonl"
    example = ("How long should tea steep?", "Black tea needs about four minutes.")

    def can_score(self, config: Config) -> bool:
        return len(label_names(config)) == 1 and not gives_scores(config)

    def for_scoring(self, examples: Examples, limit: int) -> tuple[Examples, list[str]]:
        if examples.ids is None:
            return examples, []
        examples, notes = collection.with_queries(examples)
        count = len(examples.queries)
        most = max(1, limit // collection.CANDIDATES)
        if count > most:
            examples = examples.model_copy(update={"queries": random.Random(0).sample(examples.queries, most)})
            notes.append(f"Only a seeded sample of {most:,} of the {count:,} queries is used. max_rows= allows more.")
        note = (
            f"Each query's candidates are the {collection.CANDIDATES} "
            "documents that a keyword search (BM25) ranks first."
        )
        return collection.with_candidates(examples), [*notes, note]

    def for_calibration(self, examples: Examples) -> Examples:
        """Pair each document with a query that is cut from it or, every other time, from another document."""
        found = super().for_calibration(examples)
        if examples.ids is None:
            return found
        asked = [collection.opening(found.texts[row - row % 2]) for row in range(len(found.texts))]
        return Examples(texts=asked, pairs=found.texts)

    def as_read(self, examples: Examples, config: Config) -> list[Passages]:
        if examples.queries:
            texts = dict(zip(examples.ids or (), examples.texts, strict=True))
            pairs = [(query.text, texts[name]) for query in examples.queries for name in query.candidates]
            examples = Examples(texts=[query for query, _ in pairs], pairs=[document for _, document in pairs])
        return super().as_read(examples, config)

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        """Score the outputs. Without queries, agreement is their rank correlation with the original's scores."""
        if examples.queries:
            return retrieval.score(retrieval.rerank(outputs, examples.queries), examples)
        scores = np.array([(ours[0], theirs[0]) for ours, theirs in outputs], float)
        distances = 50 * np.square(scores[:, 0] - scores[:, 1]) / max(scores[:, 1].var(), 1e-12)
        given = examples.labels or [0] * len(scores)
        marks = (RowScore((a, y), (b, y), 1, 1, far) for (a, b), y, far in zip(scores, given, distances, strict=True))
        quality = summarise(marks, {"Spearman": spearman} if examples.labels else {}, "Spearman to the original")[0]
        update: dict[str, Any] = {"agreement": max(0, spearman(scores)) if len(scores) > 1 else 100}
        if not examples.labels and len(scores) > 1:
            update["drop"] = 100 - update["agreement"]
            update["interval"] = bootstrap_interval(lambda rows: 100 - spearman(scores[rows]), len(scores))
        return Scored(quality.model_copy(update=update | {"changed": None}))

    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        return {"score": float(rows[0][0])}
