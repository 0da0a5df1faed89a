"""Reads a folder of pictures or recordings: with a subfolder for each class, a metadata.csv, or no labels at all."""

import re
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from workbench.core import Examples, WorkbenchError, track
from workbench.core.folders import Folder
from workbench.data import SUBFOLDERS, ReadOptions, media_layout, metadata
from workbench.data.media_layout import Layout
from workbench.inputs.labels import MAX_OFFERED, NUMBER, BadLabel, is_left_out, is_mapped, left_out_note, lookup, offer
from workbench.inputs.reader import Unreadable

MAX_BYTES = 200_000_000
MAX_NAMED = 10
WITHOUT_LABELS = "To score without labels, choose none as the label in the Data tab, or give columns={'label': None}."


@dataclass
class Written:
    """The files' labels as the user wrote them."""

    source: str | None = None
    """A column of the metadata, or SUBFOLDERS."""
    cells: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def values(self) -> list[str]:
        return list(dict.fromkeys(self.cells.values()))


def read(folder: Folder, options: ReadOptions) -> tuple[Examples, list[str]]:
    """Return the files' names. Each is decoded once here, so that an unreadable one is named before the run."""
    layout = media_layout.find(folder, options)
    written = written_labels(folder, layout, options)
    examples, label_notes = _labelled(folder, layout.names, written, options)
    notes = [*layout.notes, *written.notes, *label_notes]
    count = len(examples.texts)
    if count > options.max_rows and options.role == "evaluation":
        notes.append(f"Only a seeded sample of {options.max_rows:,} of the {count:,} {options.media.noun}s is used.")
    if count > options.max_rows or options.role == "calibration":
        examples = examples.shuffled(options.max_rows)
    examples, skipped = _readable(folder, examples, options)
    return examples, notes + skipped


def label_sources(folder: Folder, layout: Layout, options: ReadOptions) -> list[str]:
    """Return what the labels could be read from: the columns of the metadata, or else the subfolders."""
    file = metadata.find(folder, layout.place)
    if file:
        return list(metadata.read(folder, file, options).columns)
    return [SUBFOLDERS] if _classes(layout, options) else []


def _classes(layout: Layout, options: ReadOptions) -> dict[str, str]:
    """Return each file's subfolder, unless labels are texts: recordings are sorted by speaker, not by what is said."""
    return {} if options.task.scorer.long_labels else layout.subfolders()


def written_labels(folder: Folder, layout: Layout, options: ReadOptions) -> Written:
    if not options.labelled or options.columns.get("label", "") is None:
        return Written()
    file = metadata.find(folder, layout.place)
    if not file:
        subfolders = _classes(layout, options)
        return Written(SUBFOLDERS, subfolders) if subfolders else Written()
    table = metadata.read(folder, file, options)
    column = table.label_column(options)
    cells = table.columns[column] if column else {}
    return Written(column, {name: cells[name] for name in layout.names if cells.get(name)}, table.notes)


def offered_labels(written: Written, options: ReadOptions) -> dict[str, str | None]:
    """Return the model's name for each of the user's labels, or None where the user has to say."""
    if not options.names or len(written.values) > MAX_OFFERED:
        return {}
    known: dict[str, str | None] = {}
    for value in written.values:
        if not NUMBER.fullmatch(value) and not is_mapped(value, options.labels):
            with suppress(BadLabel):  # the task knows a class by more names than one
                (index,) = options.task.scorer.read_labels([value], [""], options.names, {})
                known[value] = options.names[index]
    offered = offer(written.values, options.names, known | options.labels)
    return offered | dict.fromkeys(_doubtful_numbers(written, options))


def _doubtful_numbers(written: Written, options: ReadOptions) -> list[str]:
    """Return the subfolders that would pass for class numbers, but may as well count months, batches or cameras.

    Numbers are trusted where there is a folder for every class, or the model's classes have nothing but numbers.
    """
    if written.source != SUBFOLDERS or not options.names:
        return []
    found = lookup(written.values, options.names, options.labels)
    numbers = {value: index for value, index in found.items() if value.isdigit() and index is not None}
    unnamed = all(re.fullmatch(r"LABEL_\d+", name) for name in options.names)
    if unnamed or len(set(numbers.values())) == len(options.names):
        return []
    return [
        value
        for value, index in numbers.items()
        if not is_mapped(value, options.labels) and not re.match(rf"0*{int(value)}\b", options.names[index])
    ]


def _labelled(folder: Folder, names: list[str], written: Written, options: ReadOptions) -> tuple[Examples, list[str]]:
    """Return the files that have a label, or all of them if none has, with notes on those that are left out."""
    left_out = [value for value in written.values if is_left_out(value, options.labels)]
    cells = {name: cell for name, cell in written.cells.items() if cell not in left_out}
    if not cells:
        return Examples(texts=names), []
    doubtful = _doubtful_numbers(written, options)
    if doubtful:
        raise WorkbenchError(
            f"The subfolder {doubtful[0]!r} of {folder.name} is a number, which need not be the model's number for "
            f"that class. Map each subfolder to a class in the Data tab, with labels= or with --labels, as in "
            f"labels={{{doubtful[0]!r}: {options.names[0]!r}}}. {WITHOUT_LABELS}"
        )
    kept = list(cells)
    mapping: dict[str, Any] = options.labels
    try:
        labels = options.task.scorer.read_labels(list(cells.values()), kept, options.names, mapping)
    except BadLabel as bad:
        raise WorkbenchError(f"{kept[bad.index]} of {folder.name} has {bad} {WITHOUT_LABELS}") from None
    notes = []
    noun = options.media.noun
    if len(written.cells) < len(names):
        notes.append(f"{len(names) - len(written.cells):,} {noun}s of {folder.name} have no label, and were skipped.")
    if left_out:
        notes.append(left_out_note(len(written.cells) - len(cells), f"{len(names):,} {noun}s", left_out))
    return Examples(texts=kept, labels=labels), notes


def _readable(folder: Folder, examples: Examples, options: ReadOptions) -> tuple[Examples, list[str]]:
    """Return the files that can be decoded, with their checksums, and a note that names the others."""
    checksums: dict[int, int] = {}
    causes = []
    noun = options.media.noun
    for row, name in enumerate(track(examples.texts)):
        with folder.open(name) as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise WorkbenchError(f"{name} is larger than {MAX_BYTES // 10**6} MB. Make it smaller, or leave it out.")
        try:
            options.task.reader.check_file(name, content)
            checksums[row] = zlib.crc32(content)
        except Unreadable as error:
            causes.append(str(error))
    listed = " ".join(causes[:MAX_NAMED])
    if not checksums:
        raise WorkbenchError(f"No {noun} of {folder.name} can be read: {causes[0]}")
    notes = [f"{len(causes):,} of the {len(examples.texts):,} {noun}s were skipped: {listed}"] if causes else []
    found = {"folder": folder.path, "checksums": list(checksums.values())}
    return examples.take(list(checksums)).model_copy(update=found), notes
