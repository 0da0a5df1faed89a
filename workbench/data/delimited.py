"""Splits text into cells: which separator it has, and which of its quotes are only part of a sentence."""

import csv
import io
import re
from collections import Counter

import pandas as pd

from workbench.core import WorkbenchError
from workbench.data import MAX_CELL
from workbench.inputs.labels import NUMBER

SEPARATORS = "\t;,|"
STRAY = "\ufdd0"
"""A code point that Unicode keeps out of text. It stands in for a stray quote while `csv` reads."""
NO_SEPARATOR = "\x1f"
MAX_CELLS = 20_000_000


def read_cells(text: str, name: str) -> pd.DataFrame:
    """Return the cells of delimited text, indexed by line number."""
    suffix = name.lower().rpartition(".")[2]
    separator = _separator(text, suffix) or NO_SEPARATOR
    if separator == NO_SEPARATOR and suffix != "csv":  # plain text has no quoting
        text = text.replace('"', STRAY)
    else:
        text = _mask_stray_quotes(text, separator)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != "\t")
    rows: dict[int, list[str]] = {}
    line = 1
    widest = 0
    try:
        for cells in reader:
            widest = max(widest, len(cells))
            if widest * (len(rows) + 1) > MAX_CELLS:
                raise WorkbenchError(
                    f"{name} has rows of up to {widest:,} columns. Keep only the texts and the labels."
                )
            rows[line] = [cell.replace(STRAY, '"') for cell in cells]
            line = reader.line_num + 1  # a quoted cell may span several lines
    except csv.Error:  # its own limit on a cell lies above ours
        raise WorkbenchError(f"Line {line} of {name} has a text of over {MAX_CELL:,} characters. Split it.") from None
    return pd.DataFrame(list(rows.values()), index=list(rows), dtype=object)


def _separator(text: str, suffix: str) -> str | None:
    """Return the separator that gives most rows one width, or None for a single column.

    `csv.Sniffer` cannot stand in: it takes the commas of prose for separators, and gives up at a title.
    """
    head = "\n".join(text.lstrip("\n")[:200_000].split("\n")[:200])
    scores = {separator: _score(head, separator) for separator in SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    needed = 1.7 if suffix == "txt" and best != "\t" else 1.0
    return best if scores[best] > needed else None


def _score(text: str, separator: str) -> float:
    """Return the share of rows that hold the separator, plus the share that it gives the commonest width."""
    lines = _quoted(separator).sub(lambda cell: "text" if cell[1] else cell[0], text).split("\n")
    rows = [line.split(separator) for line in lines if line.strip(f" {separator}")]
    split = [cells for cells in rows if len(cells) > 1]
    if not split:
        return 0
    if separator != "\t":  # the other separators occur in prose too
        one_column = len(rows[0]) == 1 and rows[0][0].strip().lower() in ("text", "sentence")
        names_a_label = "label" in map(str.lower, split[0])
        tabular = sum(map(_is_tabular, split)) >= 0.9 * len(split)
        if one_column or not (tabular or names_a_label):
            return 0
    equally_wide = max(Counter(map(len, split)).values())
    return equally_wide / len(rows) + len(split) / len(rows)


def _is_tabular(cells: list[str]) -> bool:
    """Prose has a space after each comma. A table's row does not, or has a short label or a number at one end."""
    if not cells[-1].startswith(" "):
        return True
    return any(len(cell) < 12 or NUMBER.fullmatch(cell.strip()) for cell in (cells[0], cells[-1]))


def _quoted(separator: str) -> re.Pattern[str]:
    """Return a pattern for a quote that opens a cell. Group 1 is the rest of the cell, if it is properly closed."""
    edge = re.escape(separator)
    return re.compile(rf'(?<![^{edge}\n]) *"((?:[^"]++|"")*+" *(?![^{edge}\n]))?')


def _mask_stray_quotes(text: str, separator: str) -> str:
    """Return the text with its stray quotes masked, so that they swallow no rows."""
    usual = Counter(line.count(separator) for line in text.split("\n") if line.strip()).most_common(1)

    def mask(cell: re.Match[str]) -> str:
        inner = cell[0].split("\n")
        # Tabs are rare in prose. Within quotes they mean that two stray ones have met across whole rows.
        spans_rows = separator == "\t" and len(inner) > 1 and "\t" in cell[0]
        spans_rows = spans_rows and all(line.count("\t") == usual[0][0] for line in inner[1:-1] if line)
        return cell[0].strip(" ") if cell[1] and not spans_rows else cell[0].replace('"', STRAY)

    return _quoted(separator).sub(mask, text)
