"""Reads a file of any format, or data in memory, into one form: numbered rows of text cells."""

import json
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet

from workbench.core import WorkbenchError
from workbench.core.examples import well_formed
from workbench.data import MAX_BYTES, MAX_CELL, MAX_ROWS, ReadOptions, splits
from workbench.data.delimited import read_cells
from workbench.data.text import read_text

MAX_UNPACKED = 5 * MAX_BYTES
NOT_BLANK = re.compile(r"\S")
Row = tuple[int, list[str]]


class BadSheet(WorkbenchError):
    """One sheet cannot be read. `sheets` names them all, so that the user can choose another."""

    def __init__(self, message: str, sheets: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.sheets = list(sheets)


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
    named = not all(isinstance(column, int) for column in frame.columns)
    if named:
        frame = pd.concat([pd.DataFrame([list(frame.columns)], columns=frame.columns), frame.astype(object)])
    return _table(frame, name, named, header_row=0)


def _decoded(path: Path, options: ReadOptions) -> str:
    text = read_text(path.open("rb"), path.name, options.encoding)
    if path.suffix.lower() != ".json":
        _require_at_most(path.name, text.count("\n"), 0)
    return text


def _text(path: Path, options: ReadOptions) -> Table:
    text = _decoded(path, options)
    if text.lstrip().startswith(('{"', "[{", "[\n", "{\n")):
        raise WorkbenchError(f"{path.name} looks like JSON. Give it a name that ends in .json or .jsonl.")
    return _table(read_cells(text, path.name), path.name, unit="Line", header_row=options.header_row)


def _json(path: Path, options: ReadOptions) -> Table:
    """Read a file that holds one JSON value, or one on each line."""
    values: list[Any] = []
    for value in _json_values(_decoded(path, options)):
        values += value if _is_records(value) else [value]
    one = values[0] if len(values) == 1 and not _is_records(value) else None
    parts = {key: x for key, x in one.items() if x and isinstance(x, list | dict)} if isinstance(one, dict) else {}
    if all(map(_is_records, parts.values())):
        named = list(parts)
    else:
        named = splits.among(parts) or [key for key in parts if splits.is_plain(key)]
    if len(named) > 1 or any(map(splits.kind_of, named)):
        usual = splits.usual(named, options.role)
        return _sheet({key: parts[key] for key in named}, usual, path.name, options, lambda x: _records(x, path.name))
    whole = isinstance(one, list) and len(set(map(type, one))) == 1  # and not one row, such as ["dull", 0]
    holds_columns = bool(parts) and path.suffix.lower() == ".json"
    return _records(one if whole or holds_columns else values, path.name)


def _json_values(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder()
    end = 0
    while True:
        start = NOT_BLANK.search(text, end)
        if not start:
            return
        value, end = decoder.raw_decode(text, start.start())
        yield value


def _is_records(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _records(content: Any, name: str) -> Table:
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
    return from_memory(content, name)


def _parquet(path: Path, options: ReadOptions) -> Table:
    with pyarrow.parquet.ParquetFile(path) as file:
        size = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
        _require_at_most(path.name, file.metadata.num_rows, size)
        # That size counts a repeated text once, so the true one is added up a few rows at a time.
        unpacked = 0
        for batch in file.iter_batches(min(1024, max(16, MAX_UNPACKED // (size + 1)))):
            for column in batch.columns:
                decoded = column.dictionary_decode() if isinstance(column, pyarrow.DictionaryArray) else column
                unpacked += decoded.nbytes
                _require_at_most(path.name, 0, unpacked)
    return from_memory(pd.read_parquet(path), path.name)


def _workbook(path: Path, options: ReadOptions) -> Table:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _require_at_most(path.name, 0, sum(entry.file_size for entry in archive.infolist()))
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="calamine")
    sheets = {title: sheet.set_axis(sheet.index + 1) for title, sheet in sheets.items() if not sheet.empty} or sheets
    usual = splits.usual(splits.among(sheets), options.role)
    return _sheet(sheets, usual, path.name, options, lambda x: _table(x, path.name, header_row=options.header_row))


def _sheet(sheets: dict, usual: str | None, name: str, options: ReadOptions, read: Callable[[Any], Table]) -> Table:
    """Read the sheet or split that the user chose, or else the usual one, or else the longest."""
    title = options.sheet or usual or max(sheets, key=lambda title: len(sheets[title]))
    titles = sorted(sheets, key=lambda other: other.casefold() != title.casefold())
    try:
        if titles[0].casefold() != title.casefold():
            raise WorkbenchError(f"{name} has no sheet {title!r} with rows. Its sheets are {', '.join(sheets)}.")
        table = replace(read(sheets[titles[0]]), sheets=titles)
    except WorkbenchError as error:
        raise BadSheet(str(error), titles) from None
    if len(titles) > 1 and not options.sheet:
        table.notes.append(f"{name} holds {', '.join(sheets)}, of which {title} was read. sheet= chooses another.")
    return table


READERS = {".json": _json, ".jsonl": _json, ".ndjson": _json, ".parquet": _parquet}
READERS |= dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), _workbook)


def _require_at_most(name: str, rows: int, unpacked: int) -> None:
    if rows > MAX_ROWS:
        raise WorkbenchError(f"{name} has more than {MAX_ROWS:,} rows. Give a sample of it.")
    if unpacked > MAX_UNPACKED:
        raise WorkbenchError(f"{name} unpacks to over {MAX_UNPACKED // 10**6} MB. Give a sample of it.")


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return well_formed(value).strip()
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
    number = next((number for number, cells in rows if max(map(len, cells)) > MAX_CELL), 0)
    if number:
        raise WorkbenchError(f"{unit} {number} of {name} has a text of over {MAX_CELL:,} characters. Split it.")
    filled = [sum(map(bool, cells)) for _, cells in rows]
    usual = Counter(reversed(filled)).most_common(1)[0][0]
    first = next(index for index, count in enumerate(filled) if count >= min(usual, 2))
    if header_row is not None:
        first = next((i for i, row in enumerate(rows) if row[0] >= header_row), -1)
        named = named or header_row > 0
        if header_row and rows[first][0] != header_row:
            raise WorkbenchError(f"{unit} {header_row} of {name} is empty, so it is no header. Choose another.")
    rows = rows[first:]
    notes = [f"What stands above {unit.lower()} {rows[0][0]} of {name} was taken for a title."] if first else []
    used = [column for column in range(frame.shape[1]) if any(cells[column] for _, cells in rows)]
    rows = [(number, [cells[column] for column in used]) for number, cells in rows]
    return Table(name, rows, named, unit, notes)
