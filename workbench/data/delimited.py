"""Splits text into cells: which separator it has, and which of its quotes are only part of a sentence."""

import io
import re
from collections import Counter

import pandas as pd

from workbench.core import WorkbenchError
from workbench.inputs.labels import NUMBER

SEPARATORS = "\t;,|"
STRAY = "\ufdd0"
NO_SEPARATOR = "\x1f"
"""The first is a code point that Unicode keeps out of text. It stands in for a stray quote while pandas reads."""
MAX_CELLS = 20_000_000


def read_cells(text: str, name: str) -> pd.DataFrame:
    """Return the cells of delimited text, indexed by line number."""
    suffix = name.lower().rpartition(".")[2]
    separator = _separator(text, suffix) or NO_SEPARATOR
    text, widths = _mask_stray_quotes(text, separator, quoted=separator != NO_SEPARATOR or suffix == "csv")
    widest = max(widths, default=1)
    if widest * len(widths) > MAX_CELLS:
        raise WorkbenchError(f"{name} has rows of up to {widest:,} columns. Keep only the texts and the labels.")
    options = {"dtype": object, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": separator != "\t"}
    # The line put on top settles the number of columns, and is line 0.
    cells = pd.read_csv(io.StringIO(f"x{separator * widest}\n{text}"), sep=separator, header=None, **options)
    lines = 1 + cells.map(lambda cell: cell.count("\n")).sum(axis=1)
    return cells.map(lambda cell: cell.replace(STRAY, '"')).set_axis(lines.cumsum() - lines)[1:]


def _separator(text: str, suffix: str) -> str | None:
    """Return the separator that gives most rows one width, or None for a single column."""
    head = "\n".join(text.lstrip("\n")[:200_000].split("\n")[:200])
    shares = {}
    for separator in SEPARATORS:
        lines = _quoted(separator).sub(lambda cell: "text" if cell[1] else cell[0], head).split("\n")
        rows = [line.split(separator) for line in lines if line.strip(f" {separator}")]
        split = [cells for cells in rows if len(cells) > 1]
        # Prose has a space after each comma; a table's last column does not, or is a short label or a number.
        tabular = sum(
            x[-1][:1] != " " or any(len(y) < 12 or NUMBER.fullmatch(y.strip()) for y in (x[0], x[-1])) for x in split
        )
        if split and (separator == "\t" or tabular >= 0.9 * len(split) or "label" in map(str.lower, split[0])):
            shares[separator] = Counter(map(len, split)).most_common(1)[0][1] / len(rows) + len(split) / len(rows)
            if separator != "\t" and len(rows[0]) == 1 and rows[0][0].strip().lower() in ("text", "sentence"):
                del shares[separator]
    best = max(shares, key=shares.__getitem__, default=None)
    return best if best and shares[best] > (1.0 if best == "\t" or suffix != "txt" else 1.7) else None


def _quoted(separator: str) -> re.Pattern[str]:
    """Return a pattern for a quote that opens a cell. Group 1 is the rest of the cell, if it is properly closed."""
    edge = re.escape(separator)
    return re.compile(rf'(?<![^{edge}\n]) *"((?:[^"]++|"")*+" *(?![^{edge}\n]))?')


def _mask_stray_quotes(text: str, separator: str, quoted: bool) -> tuple[str, list[int]]:
    """Return the text with its stray quotes masked, so that they swallow no rows, and the width of each row."""
    usual = Counter(line.count(separator) for line in text.split("\n") if line.strip()).most_common(1)

    def mask(cell: re.Match[str]) -> str:
        inner = cell[0].split("\n")
        # Tabs are rare in prose. Within quotes they mean that two stray ones have met across whole rows.
        rows = separator == "\t" and len(inner) > 1 and "\t" in cell[0]
        rows = rows and all(line.count("\t") == usual[0][0] for line in inner[1:-1] if line)
        return cell[0].strip(" ") if cell[1] and not rows else cell[0].replace('"', STRAY)

    text = _quoted(separator).sub(mask, text) if quoted else text.replace('"', STRAY)
    return text, [line.count(separator) + 1 for line in _quoted(separator).sub("", text).split("\n")]
