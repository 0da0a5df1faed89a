"""Scores pictures' classes or embeddings, and shows those whose answer changed."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain, islice
from typing import Any

import numpy as np

from workbench.checkpoints import ModelFiles
from workbench.core import Examples, Query
from workbench.scoring import retrieval
from workbench.scoring.classes import Classes
from workbench.scoring.embeddings import Embeddings, as_a_search
from workbench.scoring.ranking import cosine
from workbench.scoring.scorer import OutputPairs, Scored, Scorer

MAX_THUMBNAILS = 60
MAX_QUERIES = 1000


def with_thumbnails(scored: Scored, examples: Examples) -> Scored:
    """Give the first of the changed answers their pictures."""
    from workbench.inputs.picture_files import thumbnail

    first = scored.changes[:MAX_THUMBNAILS]
    rows = {name: row for row, name in enumerate(examples.texts)}
    files = examples.take([rows[change.text] for change in first]).files() if first else ()
    shown = []
    for change, file in zip(first, files, strict=True):
        shown.append(change.model_copy(update={"picture": thumbnail(*file)}))
    return scored._replace(changes=[*shown, *scored.changes[MAX_THUMBNAILS:]])


def _spaced(name: str) -> str:
    """Return a name in lower case, with one space for each run of spaces and underscores."""
    return re.sub(r"[\s_]+", " ", name.casefold())


class PictureClasses(Classes):
    def read_labels(self, cells: list[str], texts: list[str], names: list[str], mapping: Mapping[str, str]) -> Any:
        """A label may also be one of a class's names, as "tabby" is of "tabby, tabby cat", with _ for a space."""
        given = sorted(set(cells))
        ids_by_name = defaultdict(set)
        for index, name in enumerate(names):
            for synonym in (name, *name.split(",")):
                ids_by_name[_spaced(synonym.strip())].add(str(index))
        known = {}
        for cell in given:
            ids = ids_by_name[_spaced(cell)]
            if len(ids) == 1 and not cell.isdigit():
                known[cell] = min(ids)
        all_of_imagenet = len(given) == len(names) and all(re.fullmatch(r"n\d{8}", cell) for cell in given)
        if all_of_imagenet and not known:  # its classes are numbered in the order of their WordNet ids
            known = {cell: str(index) for index, cell in enumerate(given)}
        return super().read_labels(cells, texts, names, {**known, **mapping})

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        return with_thumbnails(super().score(outputs, examples, files), examples)


class PictureEmbeddings(Scorer):
    tolerance = 2.0
    shares = False
    label_column = Classes.label_column

    def read_labels(self, cells: list[str], texts: list[str], names: list[str], mapping: Mapping[str, str]) -> Any:
        numbers = {name: number for number, name in enumerate(sorted(set(cells)))}
        return [numbers[cell] for cell in cells]

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        """With classes, each picture searches for the others of its class. Without, the cosines are compared."""
        rest = iter(outputs)
        first = list(islice(rest, MAX_QUERIES))
        names = examples.texts
        labels = examples.labels or []
        members = defaultdict(list)
        for name, label in zip(names, labels, strict=False):
            members[label].append(name)
        query_rows = [row for row, label in enumerate(labels[:MAX_QUERIES]) if len(members[label]) > 1]
        if len(members) < 2 or 2 * len(query_rows) < len(first):
            scored = Embeddings().score(chain(first, rest), Examples(texts=names), files)
            pairs = list(zip(first[::2], first[1::2], strict=False))
            others, findings = as_a_search(pairs)
            return Scored(scored.quality.model_copy(update={"others": others}), findings=findings)

        queries = []
        for row in query_rows:
            relevant = {name: 1 for name in members[labels[row]] if name != names[row]}
            queries.append(Query(text=names[row], source=names[row], judged=relevant))
        query_outputs = [first[row] for row in query_rows]
        found = retrieval.search(chain(query_outputs, first, rest), queries, names, normalise=True)
        scored = retrieval.score(found, Examples(texts=names, ids=names, queries=queries))
        return with_thumbnails(scored._replace(answers=None), examples)

    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        return {"cosine to the original": cosine(rows[0], original[0])}
