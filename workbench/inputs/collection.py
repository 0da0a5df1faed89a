"""A collection: documents, and the queries that search them."""

import random
from collections.abc import Sequence

from workbench.core import Examples, Query

MIN_DOCUMENTS = 30
"""Among fewer, nearly every document is in every top ten."""
MADE_UP_QUERIES = 300
QUERY_WORDS = 12
CANDIDATES = 20


def opening(document: str) -> str:
    """Return a document's first words, which stand in for a query where there is none."""
    return " ".join(document[:1000].split()[:QUERY_WORDS])[:120]


def with_queries(examples: Examples) -> tuple[Examples, list[str]]:
    """Return the documents with their queries. Where they came with none, some are cut from the documents."""
    if examples.queries or len(examples.texts) < MIN_DOCUMENTS:
        return examples, []
    ids = examples.ids or [str(number) for number in range(len(examples.texts))]
    rows = [row for row, text in enumerate(examples.texts) if text.strip()]
    rows = sorted(random.Random(0).sample(rows, min(MADE_UP_QUERIES, len(rows))))
    queries = [Query(text=opening(examples.texts[row]), source=ids[row]) for row in rows]
    note = f"There are no queries, so the first words of {len(queries):,} documents each search for the others."
    return Examples(texts=examples.texts, ids=ids, queries=queries), [note]


def with_candidates(examples: Examples) -> Examples:
    """Give each query the documents that a keyword search (BM25) ranks first, as a reranker gets them in use."""
    import bm25s

    def words(texts: list[str]) -> list[list[str]]:
        found = bm25s.tokenize(texts, return_ids=False, show_progress=False)
        return [each or [""] for each in found]

    ids = examples.ids or []
    index = bm25s.BM25()
    index.index(words(examples.texts), show_progress=False)
    queries = []
    query_words = words([query.text for query in examples.queries])
    for query, asked in zip(examples.queries, query_words, strict=True):
        scores = index.get_scores(asked)
        best_rows = (-scores).argsort(kind="stable")[: CANDIDATES + 1]  # one may be the query's own source
        candidates = [ids[row] for row in best_rows if ids[row] != query.source]
        queries.append(query.model_copy(update={"candidates": candidates[:CANDIDATES]}))
    return examples.model_copy(update={"queries": queries})


def with_remaining_queries(examples: Examples) -> Examples:
    """Return a collection from which documents were taken, without the queries that were cut from those."""
    remaining = set(examples.ids or ())
    queries = [query for query in examples.queries if query.source in remaining]
    examples = examples.model_copy(update={"queries": queries})
    return with_candidates(examples) if any(query.candidates for query in queries) else examples


def sampled(examples: Examples, queries: Sequence[Query], limit: int) -> Examples:
    """Return about `limit` documents at most, with as many of the queries as have their judged documents among them.

    Those take up to half of the room, and the rest is a seeded sample of the other documents.
    """
    if len(examples.texts) <= limit:
        return examples.model_copy(update={"queries": list(queries)})
    rng = random.Random(0)
    ids = examples.ids or []
    needed: set[str] = set()
    kept: list[Query] = []
    for query in rng.sample(queries, len(queries)):
        needs = {*query.judged, *query.candidates}
        if not kept or len(needed) + len(needs - needed) <= limit / 2:
            needed |= needs
            kept.append(query)
    rows = [row for row, name in enumerate(ids) if name in needed]
    others = [row for row, name in enumerate(ids) if name not in needed]
    rows += rng.sample(others, max(0, limit - len(rows)))
    return examples.take(sorted(rows)).model_copy(update={"queries": kept})
