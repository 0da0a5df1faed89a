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
    rows_for_pair = 2

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        if examples.queries:
            by_cosine = _ranks_by_cosine(files.config)
            found = retrieval.search(outputs, examples.queries, examples.ids or (), by_cosine)
            return retrieval.score(found, examples)
        first_pairs: list[Any] = []

        def score_row(index: int, texts: tuple[tuple[np.ndarray, np.ndarray], ...]) -> RowScore:
            """Score one text or a pair. Each text has the run's vector and the original's."""
            if len(texts) == 2 and index < MAX_SEARCHED_PAIRS:
                first_pairs.append(texts)
            alike = np.mean([cosine(ours, theirs) for ours, theirs in texts])
            label = examples.labels[index] if examples.labels else 0
            our_first, their_first = texts[0]
            our_last, their_last = texts[-1]
            return RowScore(
                ours=(cosine(our_first, our_last), label),
                theirs=(cosine(their_first, their_last), label),
                same=float(alike),
                out_of=1,
                divergence=float(100 - 100 * alike),
            )

        stream = iter(outputs)
        # The two texts of a pair are two rows, one after the other.
        by_example = zip(stream, stream, strict=True) if examples.pairs else zip(stream, strict=True)
        marks = (score_row(index, texts) for index, texts in enumerate(by_example))
        metrics: Any = {"Spearman": spearman} if examples.labels and examples.pairs else {}
        scored = summarise(marks, metrics, "cosine to the original")
        others, findings = as_a_search(first_pairs)
        quality = scored.quality.model_copy(update={"changed": None, "others": others})
        return Scored(quality, findings=findings)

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
    queries = [first for first, _ in pairs]
    documents = [second for _, second in pairs]
    ids = [str(number) for number in range(len(pairs))]
    found = retrieval.search(queries + documents, [Query(text="")] * len(pairs), ids, normalise=True)
    kept = 100 * float(np.mean([retrieval.overlap(results.ours, results.theirs) for results in found]))
    findings = []
    if 100 - kept > retrieval.TOLERATED_OVERLAP:
        message = f"In a search, this run keeps only {kept:.0f}% of the original's first ten results."
        fix = "If it is to serve a search, score it on your own documents."
        findings.append(Finding.info("quality-drop", message, fix))
    return {retrieval.OVERLAP: (kept, 100)}, findings
