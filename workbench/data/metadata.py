"""Reads the labels of pictures or recordings from a table that lies beside or above them, such as metadata.csv."""

import re
from collections import defaultdict
from dataclasses import dataclass

from workbench.core import WorkbenchError
from workbench.core.folders import Folder, plain_name
from workbench.data import ReadOptions, splits
from workbench.data.table import read_table

NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "labels.csv")


@dataclass
class Metadata:
    file: str
    columns: dict[str, dict[str, str]]
    """For each column but that of the file names, its cell for each file."""
    notes: list[str]

    def label_column(self, options: ReadOptions) -> str | None:
        """Return the name of the column of labels, or None if the table has only file names."""
        asked = options.columns.get("label")
        patterns = [re.escape(_letters(asked))] if asked else ["label", options.task.scorer.label_column]
        matches = [name for pattern in patterns for name in self.columns if re.fullmatch(pattern, _letters(name))]
        others = [name for name in self.columns if _letters(name) not in ("split", "set", "subset")]
        if not matches and (asked or len(others) > 1):
            raise WorkbenchError(
                f"Cannot tell which column of {self.file} holds the label. They are {', '.join(self.columns)}. "
                "Choose it in the Data tab, or with columns={'label': ...} or --columns."
            )
        return next(iter(matches or others), None)


def find(folder: Folder, place: str) -> str | None:
    """Return the table that is nearest to the subfolder `place`: in it, or in a folder above it."""
    parts = place.lower().split("/")[:-1]
    places = [parts[:depth] for depth in range(len(parts), -1, -1)]
    return folder.find(*("/".join([*above, name]) for above in places for name in NAMES))


def read(folder: Folder, file: str, options: ReadOptions) -> Metadata:
    rows = [cells for _, cells in read_table(folder.files[file], options).rows]
    files = _Files(folder, file, options.media.suffixes)
    noun = options.media.noun
    width = len(rows[0])
    named = max(range(width), key=lambda column: sum(bool(files.matching(row[column])) for row in rows))
    header = [""] * width if options.media.suffixes.search(rows[0][named]) else rows.pop(0)

    found: dict[str, list[str]] = {}
    missing = []
    for row in rows:
        name = files.named_by(row[named], row)
        if name:
            found[name] = row
        else:
            missing.append(row[named])
    if not found:
        raise WorkbenchError(f"No row of {file} names a {noun} of {folder.name}. Give it a column file_name.")
    notes = []
    if missing:
        notes.append(f"{len(missing):,} rows of {file} name no {noun} that is there, such as {missing[0]!r}.")
    columns = {}
    for column, name in enumerate(header):
        if column != named:
            columns[name or str(column + 1)] = {path: row[column] for path, row in found.items()}
    return Metadata(file, columns, notes)


class _Files:
    """The files below a table, which names each by its path from there or by the end of that path."""

    def __init__(self, folder: Folder, table: str, suffixes: re.Pattern[str]) -> None:
        self._table = table
        self._by_path: dict[str, str] = {}
        self._by_ending: dict[str, list[str]] = defaultdict(list)
        place = table[: table.rfind("/") + 1]
        for name in folder.files:
            if name.startswith(place) and suffixes.search(name):
                path = name.removeprefix(place).casefold()
                self._by_path[path] = name
                parts = name.casefold().split("/")
                for start in range(len(parts)):
                    self._by_ending["/".join(parts[start:])].append(name)

    def matching(self, cell: str) -> list[str]:
        path = plain_name(cell).casefold()
        return [self._by_path[path]] if path in self._by_path else self._by_ending.get(path, [])

    def named_by(self, cell: str, row: list[str]) -> str | None:
        """Return the file that a row is about. Among namesakes, another cell must name its split or its folder."""
        candidates = self.matching(cell)
        if len(candidates) < 2:
            return next(iter(candidates), None)
        said = set(map(_as_folder, row))
        fitting = [name for name in candidates if set(map(_as_folder, name.split("/")[:-1])) & said]
        best = [name for name in fitting if set(map(_as_folder, name.split("/")[:-1])) <= said] or fitting
        if len(best) != 1:
            raise WorkbenchError(
                f"{self._table} names {cell!r}, which may be {candidates[0]} or {candidates[1]}. "
                "Give each file's folder with its name."
            )
        return best[0]


def _as_folder(name: str) -> str:
    return splits.kind_of(name) or plain_name(name).casefold()


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
