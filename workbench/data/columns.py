"""Finds the texts and labels in a table."""

import re
from collections.abc import Sequence

from workbench.errors import WorkbenchError
from workbench.tasks.examples import Examples
from workbench.tasks.table import Table

TEXT = re.compile(
    r"(review|comment)?(text|sentence|review|comment|content|tweet|message|body|input|phrase)s?[a1]?|premise"
)
PAIR = re.compile(r"(text|sentence)(b|2|pair)|hypothesis")
PAIRS = (("question", "sentence"), ("question1", "question2"), ("query", "passage"), ("question", "passage"))
LABEL = re.compile(r"(gold)?(label|class|target|sentiment|category|polarity)(s|id|name|text)?|y")


def to_examples(table: Table, name: str, label_names: Sequence[str] | None) -> tuple[Examples, int]:
    """The examples, and how many rows were skipped for having no text. Without `label_names`, labels are ignored."""
    header = [re.sub(r"[\W_]", "", cell.casefold()) for cell in table[0][1]]
    text, pair, label = (
        next((index for index, cell in enumerate(header) if pattern.fullmatch(cell)), None)
        for pattern in (TEXT, PAIR, LABEL)
    )
    for first, second in PAIRS:
        if first in header and second in header:
            text, pair = header.index(first), header.index(second)
    known = {label_name.casefold(): index for index, label_name in enumerate(label_names or ())}
    named = text is not None or (label is not None and header[label] not in known)
    rows = table[1:] if named else table
    if not rows:
        raise WorkbenchError(f"{name} has a header and no rows. Add one example on each line.")

    columns = list(zip(*(cells for _, cells in rows), strict=True))
    prose = [i for i, column in enumerate(columns) if i != label and sum(" " in c for c in column) > len(column) / 2]
    if text is None and len(prose) < 2:
        text = max(
            (i for i in range(len(columns)) if i != label), key=lambda i: sum(map(len, columns[i])), default=None
        )
    others = [index for index in range(len(columns)) if index not in (text, pair)]
    if text is None or (label is None and len(others) > 1 and label_names is not None):
        raise WorkbenchError(
            f"Cannot tell which columns of {name} hold the text and the label. "
            "Add a header row that names them text and label (and text_b for a second sentence)."
        )
    if label is None and len(others) == 1 and not (named and _is_index(header[others[0]])):
        label = others[0]
        # A header in unfamiliar words: its label cell is no label, and stands nowhere else in the column.
        cell = columns[label][0]
        if not named and cell not in columns[label][1:] and _label_id(cell, known) is None and len(rows) > 1:
            rows = rows[1:]

    kept = [(number, cells) for number, cells in rows if cells[text] and (not named or cells != table[0][1])]
    if not kept:
        raise WorkbenchError(f"The text column of {name} is empty. Add one example on each line.")
    labels = None
    if label is not None and label_names is not None and any(cells[label] for _, cells in kept):
        labels = [_label(cells[label], number, name, label_names, known) for number, cells in kept]
    pairs = None if pair is None else [cells[pair] for _, cells in kept]
    return Examples(texts=[cells[text] for _, cells in kept], pairs=pairs, labels=labels), len(rows) - len(kept)


def _is_index(header: str) -> bool:
    return header in ("", "id", "idx", "index")


def _label_id(cell: str, known: dict[str, int]) -> int | None:
    number = re.fullmatch(r"(\d+)([.,]0+)?", cell)
    return known.get(cell.casefold(), int(number[1]) if number else None)


def _label(cell: str, number: int, name: str, label_names: Sequence[str], known: dict[str, int]) -> int:
    found = _label_id(cell, known)
    if found is None or found >= len(label_names):
        choices = ", ".join(f"{index} or {label_name}" for index, label_name in enumerate(label_names[:12]))
        problem = f"the label {cell[:60]!r}, which the model does not know" if cell else "no label"
        raise WorkbenchError(f"Line {number} of {name} has {problem}. Use {choices}.")
    return found
