"""Reads a delimited text file, as people really save one, into rows of cells."""

import csv
from collections import Counter
from pathlib import Path

import charset_normalizer

from workbench.errors import WorkbenchError

MAX_BYTES = 100_000_000
MAX_ROWS = 1_000_000
MAX_CELL = 100_000
SEPARATORS = "\t;,|"
Table = list[tuple[int, list[str]]]
"""Each row's line number and cells."""


def read_table(path: Path) -> Table:
    """The rows that hold something, all equally wide, without any title above them or empty columns."""
    text = _read_text(path)
    if text.count("\n") > MAX_ROWS:
        raise WorkbenchError(f"{path.name} has more than {MAX_ROWS:,} lines. Give a sample of it.")
    if text.lstrip().startswith(('{"', "[{", "[\n", "{\n")):
        raise WorkbenchError(f"{path.name} looks like JSON. Save it as CSV or TSV, with a text and a label column.")
    separator = _separator(text, path.suffix.lower())
    rows = _split(text, separator, quoted=path.suffix.lower() == ".csv")
    if not rows:
        raise WorkbenchError(f"{path.name} has no rows. Give a file with one example on each line.")
    if any(len(cell) > MAX_CELL for _, cells in rows for cell in cells):
        raise WorkbenchError(f"{path.name} has a text of over {MAX_CELL:,} characters. Shorten or split it.")
    return _rectangle(rows, path.name)


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise WorkbenchError(f"{path.name} is larger than {MAX_BYTES // 10**6} MB. Give a sample of it.")
        content = path.read_bytes()
    except OSError as error:
        raise WorkbenchError(f"Cannot read the data file {path}: {error.strerror}. Check the path.") from None
    decoded = charset_normalizer.from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if decoded is None or "\0" in str(decoded):
        raise WorkbenchError(f"{path.name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8.")
    return str(decoded).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _separator(text: str, suffix: str) -> str | None:
    """The separator that gives most rows one width, or None for a single column."""
    head = "\n".join(text.lstrip()[:200_000].split("\n")[:200])
    shares = {}
    for separator in SEPARATORS:
        rows = [cells for _, cells in _split(head, separator, quoted=False)]
        split = [cells for cells in rows if len(cells) > 1]
        # Prose has a space after each comma; a table's last column does not, or is a short label.
        tabular = sum(not cells[-1].startswith(" ") or min(len(cells[0]), len(cells[-1])) < 12 for cells in split)
        if split and (separator == "\t" or tabular >= 0.9 * len(split)):
            shares[separator] = Counter(map(len, split)).most_common(1)[0][1] / len(rows) + len(split) / len(rows)
    best = max(shares, key=shares.__getitem__, default=None)
    return best if best and shares[best] > (1.0 if best == "\t" or suffix != ".txt" else 1.7) else None


def _split(text: str, separator: str | None, quoted: bool) -> Table:
    """Quotes count only where they are well formed, so that a stray one swallows no rows."""
    lines = text.split("\n")
    rows: Table = [(number, line.split(separator) if separator else [line]) for number, line in enumerate(lines, 1)]
    if '"' in text and (separator or quoted):
        delimiter = separator or "\0"
        width = Counter(len(cells) for _, cells in rows if any(cells)).most_common(1)[0][0]
        parsed: Table = []
        start = 0
        while start < len(lines):
            source = (lines[index] + "\n" for index in range(start, min(start + 200, len(lines))))
            reader = csv.reader(source, delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t")
            try:
                cells, used = next(reader), reader.line_num
            except csv.Error:
                cells, used = rows[start][1], 1
            spanned = [row for _, row in rows[start : start + used] if any(row)]
            if used > 1 and separator == "\t" and all(len(row) == width for row in spanned):
                cells, used = rows[start][1], 1
            parsed.append((start + 1, cells))
            start += used
        rows = parsed
    return [(number, cells) for number, cells in rows if any(cell.strip() for cell in cells)]


def _rectangle(rows: Table, name: str) -> Table:
    def filled(cells: list[str]) -> int:
        return sum(bool(cell.strip()) for cell in cells)

    usual = Counter(filled(cells) for _, cells in reversed(rows)).most_common(1)[0][0]
    first = next(index for index, (_, cells) in enumerate(rows) if filled(cells) >= min(usual, 2))
    rows = rows[first:]  # what stands alone above a wider table is its title
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    width = max(width, len(rows[0][1]))
    for number, cells in rows:
        if filled(cells[width:]):
            raise WorkbenchError(
                f"Line {number} of {name} has {len(cells)} columns where the others have {width}. "
                "Put quotes around a text that contains the separator."
            )
    padded = [
        (number, [cell.strip() for cell in cells[:width]] + [""] * (width - len(cells))) for number, cells in rows
    ]
    used = [column for column in range(width) if any(cells[column] for _, cells in padded)]
    return [(number, [cells[column] for column in used]) for number, cells in padded]
