"""The tasks that put examples in order: a score for a text or a pair, and the similarity of two embeddings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core import Examples, Finding, Source
from workbench.tasks import labels
from workbench.tasks.base import ModelFiles, Original, OutputPairs, Scored, Tensor
from workbench.tasks.config import POOLING, Config, gives_scores, label_names, read_config
from workbench.tasks.inputs import Inputs
from workbench.tasks.scoring import RowScore, bootstrap_interval, summarise
from workbench.tasks.text import TextTask


def spearman(rows: np.ndarray) -> float:
    """Return the Spearman correlation of two columns, times 100. It is 0 if a column is constant."""
    from scipy.stats import rankdata

    first, second = rankdata(rows, axis=0).T - (len(rows) + 1) / 2
    return 100 * cosine(first, second)


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    a, b = a.astype(float), b.astype(float)
    return float(np.clip(a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), np.float64(1e-30)), -1, 1))


class Ranking(TextTask):
    prompts, shares = ("Text", "Second text"), False
    label_column = r"(gold|similarity|relevance|relatedness)?(score|label|rating|target|similarity|relevance)s?|y"

    def read_labels(self, cells: list[str], texts: list[str], names: list[str], mapping: Mapping[str, str]) -> Any:
        return labels.scores([mapping.get(cell, cell) for cell in cells])


class Regression(Ranking):
    name = "regression"
    aliases: tuple[str, ...] = ("reranking", "text-ranking", "rerank")
    auto_class, heads = "AutoModelForSequenceClassification", ("ForSequenceClassification",)
    sample, example = "passages-{}.jsonl", ("How long should tea steep?", "Black tea needs about four minutes.")

    def can_score(self, config: Config) -> bool:
        return len(label_names(config)) == 1 and not gives_scores(config)

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        """Score the outputs. Agreement is their rank correlation with the original's scores."""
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


class Embeddings(Ranking):
    name, aliases = "embeddings", ("embedding", "sentence-similarity", "sentence-embeddings", "sentence-transformers")
    auto_class, output = "AutoModel", "sentence_embedding"
    sample, example = "similarity-{}.jsonl", ("A dog chases a ball.", "A puppy is playing fetch.")
    tolerance, pairs_apart = 2.0, True

    def recognises(self, config: Config) -> bool:
        return any(step["kind"] == "Pooling" for step in config.get(POOLING, ()))

    def can_score(self, config: Config) -> bool:
        return not gives_scores(config)

    def tokenize(self, tokenizer: Any, examples: Examples, limit: int) -> Any:
        """Tokenize the texts, with the two texts of a pair as two rows."""
        texts = [text for pair in zip(*filter(None, (examples.texts, examples.pairs)), strict=True) for text in pair]
        return super().tokenize(tokenizer, Examples(texts=texts), limit)

    def template(self, model: Source, original: Original, files: Path) -> tuple[Inputs, list[Finding]]:
        tokens, notes = super().template(model, original, files)
        if not self.recognises(read_config(model.folder)):
            message = "The checkpoint states no pooling, so the embedding is the mean of its tokens."
            notes.append(Finding.info("data", message))
        return tokens, notes

    def adapt(self, model: Any, folder: Path) -> None:
        from workbench.tasks.pooling import MEAN, Pooling

        if not hasattr(model, "pooling"):
            steps = read_config(folder).get(POOLING) or MEAN
            setattr(model.config, POOLING, steps)  # so that a pruned copy has it too
            model.pooling = Pooling(steps, folder)

    def result(self, model: Any, result: Any, inputs: dict[str, Any]) -> Tensor:
        return model.pooling(result["last_hidden_state"], inputs["attention_mask"])

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        def score_row(index: int, *rows: tuple[np.ndarray, np.ndarray]) -> RowScore:
            alike, label = np.mean([cosine(*row) for row in rows]), examples.labels[index] if examples.labels else 0
            ours, theirs = ((cosine(rows[0][side], rows[-1][side]), label) for side in (0, 1))
            return RowScore(ours, theirs, float(alike), 1, float(100 - 100 * alike))

        grouped = zip(*[iter(outputs)] * (2 if examples.pairs else 1), strict=True)
        metrics: Any = {"Spearman": spearman} if examples.labels and examples.pairs else {}
        scored = summarise((score_row(i, *rows) for i, rows in enumerate(grouped)), metrics, "cosine to the original")
        return Scored(scored.quality.model_copy(update={"changed": None}))

    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        pair = {"similarity of the two texts": cosine(*rows)} if len(rows) == 2 else {}
        return pair | {"cosine to the original": cosine(rows[0], original[0])}


class PooledRegression(Regression):
    """A sentence-transformers reranker: a bare encoder, whose pooling and last dense step give the score."""

    name, aliases, auto_class = "pooled-regression", (), "AutoModel"

    def recognises(self, config: Config) -> bool:
        return gives_scores(config)

    def can_score(self, config: Config) -> bool:
        return gives_scores(config)

    def adapt(self, model: Any, folder: Path) -> None:
        Embeddings().adapt(model, folder)

    def result(self, model: Any, result: Any, inputs: dict[str, Any]) -> Tensor:
        return Embeddings().result(model, result, inputs)
