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
    shown = [change.model_copy(update={"picture": thumbnail(*x)}) for change, x in zip(first, files, strict=True)]
    return scored._replace(changes=[*shown, *scored.changes[MAX_THUMBNAILS:]])


class PictureClasses(Classes):
    def read_labels(self, cells: list[str], texts: list[str], names: list[str], mapping: Mapping[str, str]) -> Any:
        """A label may also be one of a class's names, as "tabby" is of "tabby, tabby cat", with _ for a space."""
        given = sorted(set(cells))
        meanings = defaultdict(set)
        for index, name in enumerate(names):
            for word in (name, *name.split(",")):
                meanings[re.sub(r"[\s_]+", " ", word.strip().casefold())].add(str(index))
        found = {cell: meanings.get(re.sub(r"[\s_]+", " ", cell.casefold()), set()) for cell in given}
        known = {cell: min(ids) for cell, ids in found.items() if len(ids) == 1 and not cell.isdigit()}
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
        members = defaultdict(list)
        for name, label in zip(examples.texts, examples.labels or (), strict=False):
            members[label].append(name)
        asking = [row for row, label in enumerate((examples.labels or [])[:MAX_QUERIES]) if members[label][1:]]
        if len(members) < 2 or 2 * len(asking) < len(first) or not examples.labels:
            scored = Embeddings().score(chain(first, rest), Examples(texts=examples.texts), files)
            others, findings = as_a_search(list(zip(first[::2], first[1::2], strict=False)))
            return Scored(scored.quality.model_copy(update={"others": others}), (), findings)
        names = examples.texts
        classes = examples.labels
        relevant = ({x: 1 for x in members[classes[row]] if x != names[row]} for row in asking)
        queries = [Query(text=names[x], source=names[x], judged=y) for x, y in zip(asking, relevant, strict=True)]
        found = retrieval.search(chain((first[row] for row in asking), first, rest), queries, names, True)
        scored = retrieval.score(found, Examples(texts=names, ids=names, queries=queries))
        return with_thumbnails(scored._replace(answers=None), examples)

    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        return {"cosine to the original": cosine(rows[0], original[0])}
