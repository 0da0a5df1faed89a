"""Reads a file of any format, or data in memory, into one form: numbered rows of text cells."""

import json
import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd
import pyarrow.parquet

from workbench.core import WorkbenchError
from workbench.data import MAX_BYTES, MAX_CELL, MAX_ROWS, ReadOptions
from workbench.data.delimited import read_cells

MAX_UNPACKED = 5 * MAX_BYTES
Row = tuple[int, list[str]]


@dataclass
class Table:
    """The rows that hold something, all equally wide. A cell that held a list holds it as JSON."""

    name: str
    rows: list[Row]
    named: bool = False
    """Whether the first row is known to be a header. Otherwise it may be one."""
    unit: str = "Row"
    notes: list[str] = field(default_factory=list)
    sheets: list[str] = field(default_factory=list)


def read_table(path: Path, options: ReadOptions) -> Table:
    suffix = path.suffix.lower()
    try:
        return READERS.get(suffix, _text)(path, options)
    except WorkbenchError:
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        reason = str(error).strip().partition("\n")[0][:200]
        raise WorkbenchError(f"{path.name} cannot be read as {suffix or 'text'}: {reason}. Save it again.") from None


def from_memory(data: Any, name: str, label_names: Sequence[str] = ()) -> Table:
    if hasattr(data, "to_pandas"):
        frame = data.to_pandas()
        for column, feature in getattr(data, "features", {}).items():  # a Dataset's ids need not be the model's
            names = getattr(getattr(feature, "feature", feature), "names", ())
            if names and {x.casefold() for x in names} <= {x.casefold() for x in label_names}:
                frame[column] = frame[column].map(np.array([*names, ""]).__getitem__)
    else:
        try:
            frame = pd.DataFrame(data, dtype=object)
        except (ValueError, TypeError, AttributeError) as error:
            raise WorkbenchError(f"{name} is not a table ({error}). Give one record for each example.") from None
    frame = frame.set_axis(range(1, len(frame) + 1))
    if named := not all(isinstance(column, int) for column in frame.columns):
        frame = pd.concat([pd.DataFrame([list(frame.columns)], columns=frame.columns), frame.astype(object)])
    return _table(frame, name, named, header_row=0)


def _decoded(path: Path, options: ReadOptions) -> str:
    decoded = charset_normalizer.from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if decoded is None or "\0" in str(decoded):
        raise WorkbenchError(f"{path.name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8.")
    text = str(decoded).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    _require_at_most(path.name, text.count("\n") if path.suffix.lower() != ".json" else 0, 0)
    return text


def _text(path: Path, options: ReadOptions) -> Table:
    if (text := _decoded(path, options)).lstrip().startswith(('{"', "[{", "[\n", "{\n")):
        raise WorkbenchError(f"{path.name} looks like JSON. Give it a name that ends in .json or .jsonl.")
    return _table(read_cells(text, path.name), path.name, unit="Line", header_row=options.header_row)


def _json(path: Path, options: ReadOptions) -> Table:
    """Read a file that holds one JSON value, or one on each line."""
    text, values, end, decoder = _decoded(path, options), [], 0, json.JSONDecoder()
    while (start := json.decoder.WHITESPACE.match(text, end).end()) < len(text):  # type: ignore[attr-defined]
        value, end = decoder.raw_decode(text, start)
        values.append(value)
    content = values[0] if len(values) == 1 and path.suffix.lower() == ".json" else values
    if isinstance(content, dict):
        lists = [value for value in content.values() if isinstance(value, list)]
        if {"columns", "data"} <= content.keys():
            content = pd.DataFrame(content["data"], columns=content["columns"], dtype=object)
        elif len(lists) == 1 and not all(isinstance(record, str) for record in lists[0]):
            content = lists[0]
    if isinstance(content, list) and content and isinstance(content[0], dict) and "paragraphs" in content[0]:
        content = [
            {"question": asked["question"], "context": paragraph["context"], "answers": asked.get("answers")}
            for article in content
            for paragraph in article["paragraphs"]
            for asked in paragraph["qas"]
        ]
    return from_memory(content, path.name)


def _parquet(path: Path, options: ReadOptions) -> Table:
    about = pyarrow.parquet.read_metadata(path)
    size = sum(about.row_group(index).total_byte_size for index in range(about.num_row_groups))
    _require_at_most(path.name, about.num_rows, size)
    return from_memory(pd.read_parquet(path), path.name)


def _workbook(path: Path, options: ReadOptions) -> Table:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _require_at_most(path.name, 0, sum(entry.file_size for entry in archive.infolist()))
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="calamine")
    title = max(sheets, key=lambda title: len(sheets[title]))
    if options.sheet and not (title := next((x for x in sheets if x.casefold() == options.sheet.casefold()), "")):
        raise WorkbenchError(f"{path.name} has no sheet {options.sheet!r}. Its sheets are {', '.join(sheets)}.")
    table = _table(sheets[title].set_axis(sheets[title].index + 1), path.name, header_row=options.header_row)
    table.sheets = [title, *(other for other, sheet in sheets.items() if other != title and not sheet.empty)]
    if len(table.sheets) > 1 and not options.sheet:
        table.notes.append(f"Of the sheets in {path.name}, the longest was read: {title}.")
    return table


READERS = {".json": _json, ".jsonl": _json, ".ndjson": _json, ".parquet": _parquet}
READERS |= dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), _workbook)


def _require_at_most(name: str, rows: int, unpacked: int) -> None:
    if rows > MAX_ROWS or unpacked > MAX_UNPACKED:
        excess = f"has more than {MAX_ROWS:,} rows" if rows > MAX_ROWS else f"unpacks to {unpacked // 10**6:,} MB"
        raise WorkbenchError(f"{name} {excess}. Give a sample of it.")


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, Mapping):  # SQuAD's answers keep their words under this key
        return _cell(value["text"]) if "text" in value else json.dumps(value, default=str)
    if isinstance(value, list | tuple | np.ndarray):
        return json.dumps([_cell(item) for item in value], ensure_ascii=False)
    return "" if pd.isna(value) else str(value).removesuffix(".0")


def _table(
    frame: pd.DataFrame, name: str, named: bool = False, unit: str = "Row", header_row: int | None = None
) -> Table:
    """Return the frame as a table, without empty rows and columns, and without a title that stands above it."""
    _require_at_most(name, len(frame) - 1, 0)
    cleaned = ((number, list(map(_cell, cells))) for number, *cells in frame.itertuples(name=None))
    rows = [(number, cells) for number, cells in cleaned if any(cells)]
    if not rows:
        raise WorkbenchError(f"{name} has no rows. Give one example on each.")
    if number := next((number for number, cells in rows if max(map(len, cells)) > MAX_CELL), 0):
        raise WorkbenchError(f"{unit} {number} of {name} has a text of over {MAX_CELL:,} characters. Split it.")
    filled = [sum(map(bool, cells)) for _, cells in rows]
    usual = Counter(reversed(filled)).most_common(1)[0][0]
    first = next(index for index, count in enumerate(filled) if count >= min(usual, 2))
    if header_row is not None:
        first, named = next((i for i, row in enumerate(rows) if row[0] >= header_row), -1), named or header_row > 0
        if header_row and rows[first][0] != header_row:
            raise WorkbenchError(f"{unit} {header_row} of {name} is empty, so it is no header. Choose another.")
    rows, notes = rows[first:], [f"What stands above {unit.lower()} {rows[first][0]} of {name} was taken for a title."]
    ends = [max(index for index, cell in enumerate(cells) if cell) + 1 for _, cells in rows]
    width = max(ends[0], Counter(ends).most_common(1)[0][0])
    for (number, _), end in zip(rows, ends, strict=True):
        if end > width and unit == "Line":
            raise WorkbenchError(
                f"Line {number} of {name} has {end} columns where the others have {width}. "
                "Put quotes around a text that contains the separator."
            )
    used = [column for column in range(max(ends)) if any(cells[column] for _, cells in rows)]
    rows = [(number, [cells[column] for column in used]) for number, cells in rows]
    return Table(name, rows, named, unit, notes if first else [])
