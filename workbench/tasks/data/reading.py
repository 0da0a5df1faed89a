"""Turns a table into examples, and says what was left out on the way."""

from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.run import Finding, Preview
from workbench.tasks import TASKS
from workbench.tasks.data import Data, Wanted, is_path, name_of
from workbench.tasks.data.columns import Columns, find_columns
from workbench.tasks.data.table import Table, from_memory, read_table
from workbench.tasks.examples import SUFFIX, Examples
from workbench.tasks.labels import TAG, BadLabel, offer

FILE = f"rows{SUFFIX}"
SHOWN = 8


def read(data: Data, wanted: Wanted) -> tuple[Examples, list[Finding]]:
    table = _table(data, wanted)
    examples = _examples(table, find_columns(table, wanted), wanted)
    return examples, [Finding(code="data", severity="info", message=note) for note in table.notes]


def keep(out: Path, path: str, content: str, wanted: Wanted) -> dict[str, Any]:
    """The stage. `content` is the file's hash, so that an edited file is read again."""
    examples, notes = read(path, wanted)
    (out / FILE).write_text(examples.model_dump_json(), encoding="utf-8")
    return {"notes": notes}


def preview(data: Data, wanted: Wanted) -> Preview:
    """As far as reading gets, so that the columns and labels can be put right."""
    table = _table(data, wanted)
    columns, count, problem = find_columns(table, wanted), None, None
    try:
        count = len(_examples(table, columns, wanted).texts)
    except WorkbenchError as error:
        problem = str(error)
    label, classifies = columns.roles["label"], wanted.task == "text-classification"
    values = [cells[label] for _, cells in columns.rows if cells[label]] if label is not None and classifies else []
    return Preview(
        task=wanted.task,
        header=columns.names,
        columns={role: None if index is None else columns.names[index] for role, index in columns.roles.items()},
        rows=[[cell[:200] for cell in cells] for _, cells in columns.rows[:SHOWN]],
        count=count,
        labels=offer(values, wanted.names, wanted.labels),
        model_labels=wanted.names,
        notes=table.notes,
        problem=problem,
    )


def _table(data: Data, wanted: Wanted) -> Table:
    table = read_table(Path(data).expanduser()) if is_path(data) else from_memory(data, name_of(data), wanted.names)
    return _conll(table) if wanted.task == "token-classification" else table


def _conll(table: Table) -> Table:
    """A word and its tag on each line, and an empty line after each sentence, becomes a row for each sentence."""
    lines = [(number, " ".join(cells).split()) for number, cells in table.rows]
    one_tag = all(len(cells) == 1 or " " not in cells[-1] for _, cells in table.rows[:50])
    if table.named or not one_tag or not all(1 < len(x) < 6 and TAG.fullmatch(x[-1]) for _, x in lines[:50]):
        return table
    rows = [(0, ["tokens", "tags"])]
    for _, group in groupby(enumerate(lines), lambda line: line[1][0] - line[0]):
        if words := [(number, parts) for _, (number, parts) in group if parts[0] != "-DOCSTART-"]:
            rows.append((words[0][0], [" ".join(parts[end] for _, parts in words) for end in (0, -1)]))
    return Table(table.name, rows, True, table.unit)


def _examples(table: Table, columns: Columns, wanted: Wanted) -> Examples:
    if columns.problem:
        raise WorkbenchError(columns.problem)
    task, roles, name = TASKS[wanted.task], dict(columns.roles), table.name
    if len(used := [index for index in roles.values() if index is not None]) > len(set(used)):
        raise WorkbenchError(f"One column of {name} was chosen for two roles. Choose another for one of them.")

    def missing(cell: str) -> bool:
        return not cell or (wanted.task == "text-classification" and cell == "-1" and not signed)

    values = {cells[roles["label"]] for _, cells in columns.rows} if roles["label"] is not None else set()
    signed = "-1" in (*wanted.labels, *wanted.names) or (values - {""} > {"-1"} and not {"0", "1"} <= values)
    if all(map(missing, values)):  # the Hub's data sets mark a hidden label with -1
        roles["label"] = None
    at = {role: index for role, index in roles.items() if index is not None}
    lacks = {"text": lambda cell: not task.read_text(cell), "pair": lambda cell: not cell, "label": missing}
    faults = [next((role for role in at if lacks[role](cells[at[role]])), None) for _, cells in columns.rows]
    rows = [row for row, fault in zip(columns.rows, faults, strict=True) if not fault]
    if not rows:
        raise WorkbenchError(f"No row of {name} has a {' and a '.join(at)}. Add one example on each line.")
    for role, count in Counter(filter(None, faults)).items():
        what = "second text" if role == "pair" else role
        table.notes.append(f"{count:,} of the {len(faults):,} rows of {name} hold no {what} and were skipped.")
    if wanted.labelled and len(at) < len(columns.names) and not wanted.sample:
        taken = ", ".join(f"{role} from {columns.names[index]!r}" for role, index in at.items())
        table.notes.append(f"Of the {len(columns.names)} columns of {name}, these were read: {taken}.")

    cells = {role: [row[index] for _, row in rows] for role, index in at.items()}
    texts = list(map(task.read_text, cells["text"]))
    try:
        labels = task.read_labels(cells["label"], texts, wanted.names, wanted.labels) if "label" in cells else None
    except BadLabel as bad:
        raise WorkbenchError(f"{table.unit} {rows[bad.index][0]} of {name} has {bad}") from None
    examples = Examples(texts=texts, pairs=cells.get("pair"), labels=labels)
    if len(rows) > wanted.max_rows and wanted.role == "evaluation":
        table.notes.append(f"Only a seeded sample of {wanted.max_rows:,} of the {len(rows):,} rows of {name} is used.")
    shuffle = wanted.role == "calibration" or len(rows) > wanted.max_rows
    return examples.shuffled(wanted.max_rows) if shuffle else examples
