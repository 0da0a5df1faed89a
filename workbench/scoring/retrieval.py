"""Scores a search: how well each query's first results agree with the judgements, and with the original's."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from workbench.core import Change, Examples, Finding, Quality, Query
from workbench.scoring import OutputPairs, Scored
from workbench.scoring.summary import RowScore, summarise

TOP = 10
DEPTH = 100
CHUNK = 500
NDCG = "nDCG@10"
OVERLAP = "top-10 overlap"
TOLERATED_OVERLAP = 15.0
"""Results near the tenth place are almost tied, so mere rounding costs some points of overlap."""
OLD_INDEX = "on the original's index"


class Results(NamedTuple):
    """One query's results, as document ids with the best first."""

    ours: Sequence[str]
    theirs: Sequence[str]
    divergence: float
    mixed: Sequence[str] = ()
    """What the run's vector for the query finds among the original's vectors for the documents."""


def ndcg(ranked: Sequence[str], judged: Mapping[str, int]) -> float:
    """Return the normalised discounted cumulative gain of the first ten results, from 0 to 100.

    Each result gains its grade, divided by a logarithm of its place. The best possible order gains 100.
    """

    def gain(grades: Iterable[int]) -> float:
        return sum(grade / np.log2(place + 2) for place, grade in enumerate(islice(grades, TOP)))

    return 100 * gain(judged.get(x, 0) for x in ranked) / (gain(sorted(judged.values(), reverse=True)) or 1)


def recall(ranked: Sequence[str], judged: Mapping[str, int]) -> float:
    return 100 * len(judged.keys() & set(ranked)) / max(1, len(judged))


def overlap(ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    """Return the share of the original's top ten that are in the run's top ten too, from 0 to 1."""
    return len({*ours[:TOP]} & {*theirs[:TOP]}) / len(theirs[:TOP]) if len(theirs) else 1


def divergence(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Return how far two sets of scores are from giving one order: 100 times one minus their correlation."""
    ours = ours - ours.mean()
    theirs = theirs - theirs.mean()
    size = np.linalg.norm(ours) * np.linalg.norm(theirs)
    return max(0, 100 - 100 * float(ours @ theirs / size)) if size else 100.0 * bool(theirs.any())


def search(outputs: OutputPairs, queries: Sequence[Query], ids: Sequence[str], normalise: bool) -> list[Results]:
    """Return each query's best documents. The outputs are the queries' vectors and then the documents'.

    Documents come a chunk at a time and only the best so far are kept, so memory does not grow with their number.
    """
    stream = iter(outputs)

    def vectors(count: int) -> np.ndarray:
        both = np.array(list(islice(stream, count)), np.float32).swapaxes(0, 1)
        return both / np.linalg.norm(both, axis=-1, keepdims=True).clip(1e-12) if normalise else both

    our_queries, their_queries = vectors(len(queries))
    # For each of the three searches: all three scores and the row number, of each query's best documents.
    best = [np.empty((4, len(queries), 0), np.float32)] * 3
    for start in range(0, len(ids), CHUNK):
        ours, theirs = vectors(CHUNK)
        rows = np.arange(start, start + len(ours), dtype=np.float32)[None].repeat(len(queries), 0)
        chunk = np.stack([our_queries @ ours.T, their_queries @ theirs.T, our_queries @ theirs.T, rows])
        for side, kept in enumerate(best):
            merged = np.concatenate([kept, chunk], -1)
            order = (-merged[side]).argsort(kind="stable")[:, : DEPTH + 1]
            best[side] = np.take_along_axis(merged, order[None], -1)
    found = []
    for index, query in enumerate(queries):
        others = [x[:, index, [ids[int(row)] != query.source for row in x[3, index]]][:, :DEPTH] for x in best]
        ranked = [[ids[int(row)] for row in x[3]] for x in others]
        found.append(Results(ranked[0], ranked[1], divergence(others[1][0], others[1][1]), ranked[2]))
    return found


def rerank(outputs: OutputPairs, queries: Sequence[Query]) -> list[Results]:
    """Return each query's candidates in order. The outputs are their scores, one query after another."""
    stream = iter(outputs)
    found = []
    for query in queries:
        scores = np.array([(a[0], b[0]) for a, b in islice(stream, len(query.candidates))], float).T
        ours, theirs = ([query.candidates[x] for x in (-side).argsort(kind="stable")] for side in scores)
        found.append(Results(ours, theirs, divergence(*scores)))
    return found


def score(found: list[Results], examples: Examples) -> Scored:
    """Return nDCG@10 where the queries were judged, and otherwise how much of the original's top ten survives."""
    texts = dict(zip(examples.ids or (), examples.texts, strict=True))
    has_index = bool(found[0].mixed)

    def figures(query: Query, ranked: Sequence[str], mixed: Sequence[str]) -> list[float]:
        judged = query.judged
        return [ndcg(ranked, judged), recall(ranked[:TOP], judged), recall(ranked, judged), ndcg(mixed, judged)]

    def score_query(query: Query, x: Results) -> RowScore:
        before, after = (texts[ranked[0]][:150] for ranked in (x.theirs, x.ours))
        change = Change(text=query.text, label=None, original=before, answer=after) if before != after else None
        both = figures(query, x.ours, x.mixed), figures(query, x.theirs, x.theirs)
        return RowScore(*both, overlap(x.ours, x.theirs), 1, x.divergence, change)

    names = [NDCG, f"recall@{TOP}", f"recall@{DEPTH}", f"{NDCG} {OLD_INDEX}"][: 4 if has_index else 2]
    means: Any = {name: lambda rows, at=at: rows[:, at].mean() for at, name in enumerate(names) if examples.labelled}
    quality, changes, *_ = summarise(map(score_query, examples.queries, found), means, OVERLAP)
    if has_index and not examples.labelled:
        kept = 100 * float(np.mean([overlap(x.mixed, x.theirs) for x in found]))
        quality = quality.model_copy(update={"others": {f"{OVERLAP} {OLD_INDEX}": (kept, 100)}})
    answers = [x.ours for x in found], [x.theirs for x in found], [query.judged for query in examples.queries]
    return Scored(quality, changes, [_index_advice(quality)] if has_index else [], answers)


def _index_advice(quality: Quality) -> Finding:
    """Say whether the documents must be embedded again, before this model answers the queries."""
    (mixed, before) = quality.others[f"{quality.metric} {OLD_INDEX}"]
    noise = 1 if quality.metric == NDCG else 10
    if before - mixed <= noise:
        verdict = "You can keep the index that the original built."
    elif quality.figure - mixed > noise / 2:
        verdict = "The index must be rebuilt with this model."
    else:
        verdict = "Searches get worse, whether you keep the original's index or rebuild it."
    figures = (
        f"With new queries, {quality.metric} is {mixed:.1f} {OLD_INDEX}, and {quality.figure:.1f} on a rebuilt one"
    )
    return Finding.info("index", f"{verdict} {figures}. The original has {before:.1f}.")
