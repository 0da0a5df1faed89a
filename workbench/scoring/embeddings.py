"""Scores a vector for each text, by the documents that it finds or by the similarity of pairs."""

from typing import Any

import numpy as np

from workbench.checkpoints import Config, ModelFiles
from workbench.checkpoints.config import POOLING, encoder_step
from workbench.core import Examples, Finding, Query, WorkbenchError
from workbench.inputs import collection
from workbench.scoring import retrieval
from workbench.scoring.ranking import Ranking, cosine, spearman
from workbench.scoring.scorer import OutputPairs, Scored
from workbench.scoring.summary import RowScore, summarise

MAX_SEARCHED_PAIRS = 1000


class Embeddings(Ranking):
    tolerance = 2.0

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
