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
# A trimmed output has a row for each token: its logits, and then the place in the text at which it ends.
_LOGITS = slice(None, -1)
_END = -1


def entities(tags: Sequence[str], names: Sequence[str] = ("O",)) -> set[Entity]:
    """Return the entities as CoNLL counts them, given the model's tags in `names`.

    Equal tags with no prefix join into one entity. If the model has no O, as for parts of speech, each stands alone.
    """
    found: list[Entity] = []
    previous_prefix = "O"
    for index, tag in enumerate(tags):
        if labels.TAG.fullmatch(tag):  # as in B-PER
            prefix = tag[0]
            kind = tag[2:]
        else:
            prefix = "I" if "O" in names else "S"
            kind = tag
        if prefix in "IEL" and previous_prefix in "BI":
            first_word, _, open_kind = found[-1]
            if open_kind == kind:
                found[-1] = (first_word, index, kind)
            else:
                found.append((index, index, kind))
        elif prefix != "O":
            found.append((index, index, kind))
        previous_prefix = prefix
    return set(found)


def _in_model_scheme(tags: list[str], names: set[str]) -> list[str]:
    """Return the tags with B- and I- added or removed, where that makes them the model's. `names` is casefolded."""
    converted = []
    for previous, tag in pairwise(["", *tags]):
        prefix = "I" if tag == previous else "B"
        forms = (tag, f"{prefix}-{tag}", f"I-{tag}", re.sub("^[BIESLU]-", "", tag))
        converted.append(next((form for form in forms if form.casefold() in names), tag))
    return converted


def by_word(tokens: np.ndarray, text: str, pattern: str) -> tuple[list[tuple[int, int]], np.ndarray]:
    """Return the spans of the uncut words, and their first tokens' logits. A token's row ends with its end offset."""
    token_ends = tokens[:, _END]
    last_read = token_ends.max(initial=0)
    places = [word.span() for word in re.finditer(pattern, text) if word.start() < last_read]
    word_starts = [start for start, _ in places]
    first_tokens = np.searchsorted(token_ends, word_starts, "right").astype(int)
    return places, tokens[first_tokens, _LOGITS]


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
        all_tags = [tag for row in rows for tag in _in_model_scheme(row, known)]
        try:
            tag_ids = iter(labels.ids(all_tags, names, mapping))
        except labels.BadLabel as bad:  # its index counts tags, and the user needs the row
            row_ends = np.cumsum([len(row) for row in rows])
            bad.index = int(np.searchsorted(row_ends, bad.index, "right"))
            raise
        return [[names[next(tag_ids)] for _ in row] for row in rows]

    def trim(self, output: np.ndarray, length: int, key: Any) -> np.ndarray:
        tokens = np.hstack([output[:length], key[:, None]], dtype=np.float32)
        return tokens[key > 0]  # special tokens end at 0

    def unread(self, theirs: np.ndarray, files: ModelFiles) -> np.ndarray:
        outside = [name.upper() == "O" for name in label_names(files.config)]
        logits = np.tile(outside, (len(theirs), 1))
        return np.column_stack([logits, theirs[:, _END]]).astype(np.float32)

    def score(self, outputs: OutputPairs, examples: Examples, files: ModelFiles) -> Scored:
        names = label_names(files.config)

        def score_row(index: int, ours: np.ndarray, theirs: np.ndarray) -> RowScore:
            text = examples.texts[index]
            right = entities(examples.labels[index] if examples.labels else (), names)
            pattern = r"\S+" if examples.labels else WORD
            places, our_logits = by_word(ours, text, pattern)
            _, their_logits = by_word(theirs, text, pattern)
            found = _predicted_entities(our_logits, names)
            original = _predicted_entities(their_logits, names)

            def listed(some: set[Entity]) -> str:
                read = [(first, last, kind) for first, last, kind in sorted(some) if last < len(places)]
                return ", ".join(_entity_text(entity, places, text) for entity in read)

            change = None
            if found != original:
                label = listed(right) if examples.labels else None
                change = Change(text=text[:1000], label=label, original=listed(original), answer=listed(found))
            same, out_of = _f1_fraction(found, original)
            return RowScore(
                ours=_f1_fraction(found, right),
                theirs=_f1_fraction(original, right),
                same=same,
                out_of=out_of,
                divergence=hellinger(our_logits, their_logits) if places else 0,
                change=change,
            )

        marks = (score_row(index, *pair) for index, pair in enumerate(outputs))
        scored = summarise(marks, {"entity F1": share} if examples.labels else {})
        baseline = scored.quality.baseline
        if baseline is None or baseline > 30:
            return scored
        message = f"The original's entity F1 is only {baseline:.0f}. Your tags' ids may not be in the model's order."
        fix = f"Give the tags by name. The model's order is {', '.join(names[:20])}."
        return scored._replace(findings=[Finding.warning("labels-swapped", message, fix)])

    def describe(self, rows: list[np.ndarray], original: list[np.ndarray], asked: Examples, files: ModelFiles) -> Any:
        text = asked.texts[0]
        places, logits = by_word(rows[0], text, WORD)
        confidence = softmax(logits).max(-1)
        described = {}
        for entity in sorted(_predicted_entities(logits, label_names(files.config))):
            first, last, _ = entity
            described[_entity_text(entity, places, text)] = float(confidence[first : last + 1].mean())
        return described

    def pruning_signal(self, output: Tensor, mask: Tensor) -> Tensor:
        """Return each token's margin, weighted down the larger it is, because most tokens are plainly no entity."""
        margin = -output.topk(2).values.diff()
        weight = (-margin.detach() / 4).exp()
        return super().pruning_signal(margin * weight, mask)


def _predicted_entities(logits: np.ndarray, names: list[str]) -> set[Entity]:
    tags = [names[tag_id] for tag_id in logits.argmax(-1)]
    return entities(tags, names)


def _f1_fraction(found: set[Entity], wanted: set[Entity]) -> tuple[int, int]:
    """Return the numerator and the denominator of F1, which are each summed over the rows."""
    return 2 * len(found & wanted), len(found) + len(wanted)


def _entity_text(entity: Entity, places: list[tuple[int, int]], text: str) -> str:
    first_word, last_word, kind = entity
    start, _ = places[first_word]
    _, end = places[last_word]
    return f"{text[start:end]} ({kind})"
