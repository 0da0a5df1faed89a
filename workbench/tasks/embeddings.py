"""Embeddings: a vector for each text, judged by the documents that it finds or by the similarity of pairs."""

from pathlib import Path
from typing import Any

import numpy as np

from workbench.core import Examples, Finding, Query, Source, WorkbenchError
from workbench.tasks import collection, retrieval
from workbench.tasks.base import ModelFiles, Original, OutputPairs, Scored, Tensor
from workbench.tasks.classification import Classification
from workbench.tasks.config import POOLING, Config, encoder_step, gives_scores, has_setfit_head, read_config
from workbench.tasks.inputs import Inputs
from workbench.tasks.ranking import Ranking, Regression, cosine, spearman
from workbench.tasks.scoring import RowScore, summarise
from workbench.tasks.sentence_settings import AS_MODULE
from workbench.tasks.text import TextTask
from workbench.tasks.tokens import Passages

PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
"""The prompts that sentence-transformers looks for, in `encode_query` and in `encode_document`."""
MAX_SEARCHED_PAIRS = 1000


class Embeddings(Ranking):
    name = "embeddings"
    aliases = ("embedding", "sentence-similarity", "sentence-embeddings", "sentence-transformers")
    auto_class = "AutoModel"
    output = "sentence_embedding"
    also_gives = ("last_hidden_state",)
    example = ("A dog chases a ball.", "A puppy is playing fetch.")
    sample_labels = frozenset({"positive"})
    tolerance = 2.0

    def recognises(self, config: Config) -> bool:
        return any(step["kind"] == "Pooling" for step in config.get(POOLING, ()))

    def can_score(self, config: Config) -> bool:
        return not gives_scores(config) and not has_setfit_head(config)

    def sample_file(self, role: str) -> str:
        """Score on another kind of text than was fitted on, so that a model that has narrowed to one kind shows."""
        return "reviews-evaluation.tsv" if role == "evaluation" else "similarity-calibration.jsonl"

    def for_scoring(self, examples: Examples, limit: int) -> tuple[Examples, list[str]]:
        return (examples, []) if examples.pairs else collection.with_queries(examples)

    def for_calibration(self, examples: Examples) -> Examples:
        """Follow each long document with a few of its words, since the model must go on understanding queries."""
        found = super().for_calibration(examples)
        if examples.ids is None:
            return found
        both = (dict.fromkeys((text, collection.opening(text))) for text in found.texts)
        return Examples(texts=[text for pair in both for text in pair])

    def as_read(self, examples: Examples, config: Config) -> list[Passages]:
        """Return a row for each query and then for each text. The two texts of a pair are two rows."""
        texts = [text for pair in zip(*filter(None, (examples.texts, examples.pairs)), strict=True) for text in pair]
        if not examples.queries:
            return super().as_read(Examples(texts=texts), config)
        queries = [query.text for query in examples.queries]
        return [_in_role("query", queries, config), _in_role("document", texts, config)]

    def checks(self) -> list[tuple[str, str | None]]:
        return [(text, pair) for text, pair in super().checks() if pair is None]

    def follows_steps(self) -> bool:
        return True

    def steps(self, config: Config) -> list[Config]:
        mean = {"word_embedding_dimension": config.get("hidden_size") or config.get("dim") or config.get("d_model")}
        return config.get(POOLING) or [{"kind": "Transformer"}, {"kind": "Pooling", "pooling_mode": "mean", **mean}]

    def template(self, model: Source, original: Original, files: Path) -> tuple[Inputs, list[Finding]]:
        tokens, notes = super().template(model, original, files)
        if not self.recognises(read_config(model.folder)):
            message = "The checkpoint states no pooling, so the embedding is the mean of its tokens."
            notes.append(Finding.info("data", message))
        return tokens, notes

    def adapt(self, model: Any, folder: Path) -> None:
        from workbench.tasks.pooling import Pooling

        if not hasattr(model, "pooling"):
            steps = self.steps(read_config(folder))
            setattr(model.config, POOLING, steps)  # so that a pruned copy has it too
            model.pooling = Pooling(steps, folder)

    def result(self, model: Any, result: Any, inputs: dict[str, Any]) -> Tensor:
        return model.pooling(result["last_hidden_state"], inputs["attention_mask"])

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        if examples.queries:
            by_cosine = _ranks_by_cosine(files.config)
            return retrieval.score(retrieval.search(outputs, examples.queries, examples.ids or (), by_cosine), examples)
        first_pairs: list[Any] = []

        def score_row(index: int, *rows: tuple[np.ndarray, np.ndarray]) -> RowScore:
            first_pairs.extend([rows] * (len(rows) == 2 and index < MAX_SEARCHED_PAIRS))
            alike = np.mean([cosine(*row) for row in rows])
            label = examples.labels[index] if examples.labels else 0
            ours, theirs = ((cosine(rows[0][side], rows[-1][side]), label) for side in (0, 1))
            return RowScore(ours, theirs, float(alike), 1, float(100 - 100 * alike))

        grouped = zip(*[iter(outputs)] * (2 if examples.pairs else 1), strict=True)
        metrics: Any = {"Spearman": spearman} if examples.labels and examples.pairs else {}
        scored = summarise((score_row(i, *rows) for i, rows in enumerate(grouped)), metrics, "cosine to the original")
        others, findings = as_a_search(first_pairs)
        return Scored(scored.quality.model_copy(update={"changed": None, "others": others}), (), findings)

    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        pair = {"similarity of the two texts": cosine(*rows)} if len(rows) == 2 else {}
        return pair | {"cosine to the original": cosine(rows[0], original[0])}


def _in_role(role: str, texts: list[str], config: Config) -> Passages:
    """Return the texts as `encode_query` or `encode_document` reads them."""
    step = encoder_step(config)
    prompts = step.get("stated", {}).get("prompts") or {}
    prompt = next((prompts[name] for name in PROMPT_NAMES[role] if name in prompts), step.get("prompt")) or ""
    if prompt and not all(each.get("include_prompt", True) for each in config[POOLING]):
        raise WorkbenchError(f"The pooling leaves out the {role} prompt, which is not applied here. {AS_MODULE}")
    return Passages(Examples(texts=texts), prompt, step.get(f"{role}_length"))


def _ranks_by_cosine(config: Config) -> bool:
    """Return whether a search compares vectors by their cosine, and not by their dot product."""
    similarity = encoder_step(config).get("stated", {}).get("similarity_fn_name") or "cosine"
    normalised = any(step["kind"] == "Normalize" for step in config.get(POOLING, [])[-1:])
    if similarity not in ("cosine", "dot") and not (similarity == "euclidean" and normalised):
        raise WorkbenchError(f"The model ranks by {similarity}, and a search here uses the cosine or the dot product.")
    return similarity != "dot"


def as_a_search(pairs: list[Any]) -> tuple[dict[str, tuple[float, float]], list[Finding]]:
    """Let the first texts search the second ones. Pairs can keep their order in a model that finds other documents."""
    if len(pairs) < collection.MIN_DOCUMENTS:
        return {}, []
    outputs = [pair[side] for side in (0, 1) for pair in pairs]
    ids = list(map(str, range(len(pairs))))
    found = retrieval.search(outputs, [Query(text="")] * len(pairs), ids, True)
    kept = 100 * float(np.mean([retrieval.overlap(x.ours, x.theirs) for x in found]))
    message = f"In a search, this run keeps only {kept:.0f}% of the original's first ten results."
    finding = Finding.info("quality-drop", message, "If it is to serve a search, score it on your own documents.")
    return {retrieval.OVERLAP: (kept, 100)}, [finding] * (100 - kept > retrieval.TOLERATED_OVERLAP)


class PooledHead(TextTask):
    """A bare encoder, whose pooling and last dense step give the logits."""

    aliases: tuple[str, ...] = ()
    auto_class = "AutoModel"
    also_gives = Embeddings.also_gives

    def follows_steps(self) -> bool:
        return True

    def recognises(self, config: Config) -> bool:
        return self.can_score(config)

    def steps(self, config: Config) -> list[Config]:
        return config[POOLING]

    def adapt(self, model: Any, folder: Path) -> None:
        Embeddings().adapt(model, folder)

    def result(self, model: Any, result: Any, inputs: dict[str, Any]) -> Tensor:
        return Embeddings().result(model, result, inputs)


class PooledRegression(PooledHead, Regression):
    """A sentence-transformers reranker."""

    name = "pooled-regression"

    def can_score(self, config: Config) -> bool:
        return gives_scores(config)


class SetFitClassification(PooledHead, Classification):
    """A SetFit classifier, whose head `models.setfit` has turned into a dense step."""

    name = "setfit-classification"
    safe_sparsity = Embeddings.safe_sparsity
    heads: tuple[str, ...] = ()
    prompts = ("Text", "")

    def can_score(self, config: Config) -> bool:
        return has_setfit_head(config)
