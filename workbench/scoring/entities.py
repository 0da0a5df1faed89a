"""Scores a tag for each word, by the entities that the tags mark out."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from workbench.checkpoints import Config, ModelFiles
from workbench.checkpoints.config import label_names
from workbench.core import Change, Examples, Finding
from workbench.inputs import labels
from workbench.scoring.scorer import OutputPairs, Scored, Scorer, Tensor
from workbench.scoring.summary import RowScore, hellinger, share, softmax, summarise

Entity = tuple[int, int, str]
"""Its first word, its last word and its kind."""
WORD = r"\w+|[^\w\s]"


def entities(tags: Sequence[str], names: Sequence[str] = ("O",)) -> set[Entity]:
    """Return the entities as CoNLL counts them, given the model's tags in `names`.

    Equal tags with no prefix join into one entity. If the model has no O, as for parts of speech, each stands alone.
    """
    found: list[Entity] = []
    before = "O"
    for index, tag in enumerate(tags):
        prefix, kind = (tag[0], tag[2:]) if labels.TAG.fullmatch(tag) else ("I" if "O" in names else "S", tag)
        if prefix in "IEL" and before in "BI" and found[-1][2] == kind:
            found[-1] = (found[-1][0], index, kind)
        elif prefix != "O":
            found.append((index, index, kind))
        before = prefix
    return set(found)


def _in_model_scheme(tags: list[str], names: set[str]) -> list[str]:
    """Return the tags with B- and I- added or removed, where that makes them the model's. `names` is casefolded."""
    forms = (
        (tag, f"{'I' if tag == before else 'B'}-{tag}", f"I-{tag}", re.sub("^[BIESLU]-", "", tag))
        for before, tag in pairwise(["", *tags])
    )
    return [next((form for form in each if form.casefold() in names), each[0]) for each in forms]


def by_word(tokens: np.ndarray, text: str, pattern: str) -> tuple[list[tuple[int, int]], np.ndarray]:
    """Return the spans of the uncut words, and their first tokens' logits. A token's row ends with its end offset."""
    places = [word.span() for word in re.finditer(pattern, text) if word.start() < tokens[:, -1].max(initial=0)]
    return places, tokens[np.searchsorted(tokens[:, -1], [start for start, _ in places], "right").astype(int), :-1]


class Entities(Scorer):
    label_column = "(ner|entity)(tags?|labels?)?|tags|labels?"
    long_labels = True

    def label_names(self, config: Config) -> list[str]:
        return label_names(config)

    def read_labels(self, cells: list[str], texts: list[str], names: list[str], mapping: Mapping[str, str]) -> Any:
        rows = [labels.items(cell) or cell.replace(",", " ").split() for cell in cells]
        for index, (row, text) in enumerate(zip(rows, texts, strict=True)):
            if len(row) != len(text.split()):
                raise labels.BadLabel(index, f"{len(text.split())} words and {len(row)} tags. Give each word a tag.")
        known = {name.casefold() for name in (*names, *mapping)}
        try:
            found = iter(labels.ids([tag for row in rows for tag in _in_model_scheme(row, known)], names, mapping))
        except labels.BadLabel as bad:
            bad.index = int(np.searchsorted(np.cumsum([len(row) for row in rows]), bad.index, "right"))
            raise
        return [[names[next(found)] for _ in row] for row in rows]

    def trim(self, output: np.ndarray, length: int, key: Any) -> np.ndarray:
        return np.hstack([output[:length], key[:, None]], dtype=np.float32)[key > 0]

    def unread(self, theirs: np.ndarray, files: ModelFiles) -> np.ndarray:
        outside = [name.upper() == "O" for name in label_names(files.config)]
        return np.hstack([np.tile(outside, (len(theirs), 1)), theirs[:, -1:]], dtype=np.float32)

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        names = label_names(files.config)

        def score_row(index: int, ours: np.ndarray, theirs: np.ndarray) -> RowScore:
            text = examples.texts[index]
            right = entities(examples.labels[index] if examples.labels else (), names)
            (places, a), (_, b) = (by_word(x, text, r"\S+" if examples.labels else WORD) for x in (ours, theirs))
            found, original = (entities([names[tag] for tag in logits.argmax(-1)], names) for logits in (a, b))

            def listed(some: set[Entity]) -> str:
                return ", ".join(_entity_text(x, places, text) for x in sorted(some) if x[1] < len(places))

            label = listed(right) if examples.labels else None
            change = Change(text=text[:1000], label=label, original=listed(original), answer=listed(found))
            figures = [(2 * len(x & y), len(x) + len(y)) for x, y in ((found, right), (original, right))]
            same = (2 * len(found & original), len(found) + len(original))
            far = hellinger(a, b) if places else 0
            return RowScore(figures[0], figures[1], *same, far, change if found != original else None)

        marks = (score_row(index, *pair) for index, pair in enumerate(outputs))
        scored = summarise(marks, {"entity F1": share} if examples.labels else {})
        baseline = scored.quality.baseline
        if baseline is None or baseline > 30:
            return scored
        message = f"The original's entity F1 is only {baseline:.0f}. Your tags' ids may not be in the model's order."
        fix = f"Give the tags by name. The model's order is {', '.join(names[:20])}."
        return scored._replace(findings=[Finding.warning("labels-swapped", message, fix)])

    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        (places, logits) = by_word(rows[0], asked.texts[0], WORD)
        names = label_names(files.config)
        found = entities([names[tag] for tag in logits.argmax(-1)], names)
        confidence = softmax(logits).max(-1)
        return {
            _entity_text(x, places, asked.texts[0]): float(confidence[x[0] : x[1] + 1].mean()) for x in sorted(found)
        }

    def pruning_signal(self, output: Tensor, mask: Tensor) -> Tensor:
        """Return each token's margin, weighted down the larger it is, because most tokens are plainly no entity."""
        margin = -output.topk(2).values.diff()
        return super().pruning_signal(margin * (-margin.detach() / 4).exp(), mask)


def _entity_text(entity: Entity, places: list[tuple[int, int]], text: str) -> str:
    return f"{text[places[entity[0]][0] : places[entity[1]][1]]} ({entity[2]})"
