"""Reads a folder of pictures: with a subfolder for each class, with a metadata.csv, or with no labels at all."""

import re
import zlib
from pathlib import PurePosixPath

from workbench.core import Examples, WorkbenchError, track
from workbench.core.folders import Folder
from workbench.data import ReadOptions
from workbench.data.table import SPLITS, read_table
from workbench.tasks.labels import BadLabel, is_left_out
from workbench.tasks.picture_files import MAX_BYTES, Unreadable, decode

PICTURE = re.compile(r"\.(jpe?g|jfif|png|webp|bmp|gif|tiff?|avif|heic|heif|p[pg]m)$", re.I)
METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "labels.csv")


def read(folder: Folder, options: ReadOptions) -> tuple[Examples, list[str]]:
    """Return the pictures' names. Each is decoded once here, so that an unreadable one is named before the run."""
    prefix, notes = _split(folder, options)
    names = [name for name in folder.files if name.startswith(prefix) and PICTURE.search(name)]
    if not names:
        raise WorkbenchError(f"{folder.name} holds no pictures. Give a folder of JPEG or PNG files.")
    labelled = options.labelled and options.columns.get("label", "") is not None
    cells = _label_cells(folder, prefix, names, options, notes) if labelled else {}
    cells = {name: cell for name, cell in cells.items() if cell and not is_left_out(cell, options.labels)}
    if cells and len(cells) < len(names):
        notes.append(
            f"{len(names) - len(cells):,} pictures of {folder.name} have no label that counts, and were skipped."
        )
    names, labels = list(cells) or names, None
    try:
        mapping: dict = options.labels
        labels = options.task.read_labels(list(cells.values()), names, options.names, mapping) if cells else None
    except BadLabel as bad:
        without = "To score without labels, give columns={'label': None}."
        raise WorkbenchError(f"{names[bad.index]} of {folder.name} has {bad} {without}") from None
    examples = Examples(texts=names, labels=labels)
    if len(names) > options.max_rows and options.role == "evaluation":
        notes.append(f"Only a seeded sample of {options.max_rows:,} of the {len(names):,} pictures is used.")
    if len(names) > options.max_rows or options.role == "calibration":
        examples = examples.shuffled(options.max_rows)
    checksums = {row: x for row, name in enumerate(track(examples.texts)) if (x := _checksum(folder, name)) is not None}
    if unreadable := [name for row, name in enumerate(examples.texts) if row not in checksums]:
        listed = ", ".join(unreadable[:10]) + f" and {len(unreadable) - 10:,} more" * (len(unreadable) > 10)
        if not checksums:
            raise WorkbenchError(f"No picture of {folder.name} can be read: {listed}. Save them as JPEG or PNG.")
        notes.append(f"These cannot be read as pictures, and were skipped: {listed}.")
    found = {"folder": folder.path, "checksums": list(checksums.values())}
    return examples.take(list(checksums)).model_copy(update=found), notes


def _checksum(folder: Folder, name: str) -> int | None:
    with folder.open(name) as file:
        if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise WorkbenchError(f"{name} is larger than {MAX_BYTES // 10**6} MB. Scale it down, or leave it out.")
    try:
        decode(name, content, 8)
    except Unreadable:
        return None
    return zlib.crc32(content)


def _split(folder: Folder, options: ReadOptions) -> tuple[str, list[str]]:
    """Return the subfolder to read, where the pictures are divided into such as train and test."""
    tops = {name.partition("/")[0] for name in folder.files if PICTURE.search(name)}
    if not tops or not {top.lower() for top in tops} <= set(SPLITS) or folder.find(*METADATA):
        return "", []
    order = (str(options.sheet).lower(), *(SPLITS[::-1] if options.role == "calibration" else SPLITS))
    chosen = min(tops, key=lambda top: order.index(top.lower()))
    return f"{chosen}/", [f"{folder.name} holds {', '.join(sorted(tops))}, of which {chosen} was read."]


def _label_cells(
    folder: Folder, prefix: str, names: list[str], options: ReadOptions, notes: list[str]
) -> dict[str, str]:
    """Return each picture's label as it is written."""
    if not (file := folder.find(*(prefix.lower() + name for name in METADATA))):
        parts = {name: name.removeprefix(prefix).split("/") for name in names}
        return {name: path[0] for name, path in parts.items() if path[1:]}
    rows = [cells for _, cells in read_table(folder.files[file], options).rows]
    known = {PurePosixPath(name).name.casefold(): name for name in names}
    known = (known if len(known) == len(names) else {}) | {x.removeprefix(prefix).casefold(): x for x in names}

    def picture(cell: str) -> str | None:
        return known.get(cell.replace("\\", "/").removeprefix("./").casefold())

    named = max(range(len(rows[0])), key=lambda column: sum(bool(picture(row[column])) for row in rows))
    header = [] if PICTURE.search(rows[0][named]) else [re.sub(r"[\W_]", "", x.casefold()) for x in rows.pop(0)]
    if len(missing := [row[named] for row in rows if not picture(row[named])]) == len(rows):
        raise WorkbenchError(f"No row of {file} names a picture of {folder.name}. Give it a column file_name.")
    if missing:
        notes.append(f"{len(missing):,} rows of {file} name no picture that is there, such as {missing[0]!r}.")
    asked = re.sub(r"[\W_]", "", (options.columns.get("label") or "").casefold())
    patterns = [re.escape(asked)] if asked else ["label", options.task.label_column]
    matches = [at for x in patterns for at, cell in enumerate(header) if re.fullmatch(x, cell)]
    others = [column for column in range(len(rows[0])) if column != named]
    if not matches and (asked or len(others) > 1):
        raise WorkbenchError(
            f"It is not clear which column of {file} is the label. Name it with columns={{'label': ...}}."
        )
    cells = {picture(row[named]): row[column] for column in (matches or others)[:1] for row in rows}
    return {name: cells[name] for name in names if name in cells}
