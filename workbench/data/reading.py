"""Turns a table into examples, and says what was left out on the way."""

from collections import Counter
from itertools import groupby
from pathlib import Path

from workbench.core import Examples, Finding, WorkbenchError
from workbench.data import Data, Preview, ReadOptions, is_path, name_of
from workbench.data.columns import Columns, find_columns
from workbench.data.table import Table, from_memory, read_table
from workbench.tasks.labels import TAG, BadLabel, is_left_out, offer

SHOWN = 8


def read(data: Data, options: ReadOptions) -> tuple[Examples, list[Finding]]:
    table = _table(data, options)
    examples = _examples(table, find_columns(table, options), options)
    return examples, [Finding.info("data", note) for note in table.notes]


def preview(data: Data, options: ReadOptions) -> Preview:
    """Return as much as can be read, with any problem, so that the user can correct the columns and labels."""
    table = _table(data, options)
    columns, count, problem = find_columns(table, options), None, None
    try:
        count = len(_examples(table, columns, options).texts)
    except WorkbenchError as error:
        problem = str(error)
    label, classifies = columns.roles["label"], options.task.name == "text-classification"
    values = [cells[label] for _, cells in columns.rows if cells[label]] if label is not None and classifies else []
    return Preview(
        task=options.task.name,
        header=columns.names,
        columns={role: None if index is None else columns.names[index] for role, index in columns.roles.items()},
        rows=[[cell[:200] for cell in cells] for _, cells in columns.rows[:SHOWN]],
        count=count,
        labels=offer(values, options.names, options.labels),
        model_labels=options.names,
        notes=table.notes,
        problem=problem,
        sheets=table.sheets,
        header_row=columns.header_row,
    )


def _table(data: Data, options: ReadOptions) -> Table:
    table = (
        read_table(Path(data).expanduser(), options)
        if is_path(data)
        else from_memory(data, name_of(data), options.names)
    )
    return _conll(table) if options.task.name == "token-classification" else table


def _conll(table: Table) -> Table:
    """Convert CoNLL (a word and its tag on each line, an empty line after each sentence) to a row per sentence."""
    lines = [(number, " ".join(cells).split()) for number, cells in table.rows]
    one_tag = all(len(cells) == 1 or " " not in cells[-1] for _, cells in table.rows[:50])
    if table.named or not one_tag or not all(1 < len(x) < 6 and TAG.fullmatch(x[-1]) for _, x in lines[:50]):
        return table
    rows = [(0, ["tokens", "tags"])]
    for _, group in groupby(enumerate(lines), lambda line: line[1][0] - line[0]):
        if words := [(number, parts) for _, (number, parts) in group if parts[0] != "-DOCSTART-"]:
            rows.append((words[0][0], [" ".join(parts[end] for _, parts in words) for end in (0, -1)]))
    return Table(table.name, rows, True, table.unit)


def _examples(table: Table, columns: Columns, options: ReadOptions) -> Examples:
    if columns.problem:
        raise WorkbenchError(columns.problem)
    task, roles, name = options.task, dict(columns.roles), table.name
    if len(used := [index for index in roles.values() if index is not None]) > len(set(used)):
        raise WorkbenchError(f"One column of {name} was chosen for two roles. Choose another for one of them.")

    def missing(cell: str) -> bool:
        return (
            not cell
            or is_left_out(cell, options.labels)
            or (options.task.name == "text-classification" and cell == "-1" and not signed)
        )

    values = {cells[roles["label"]] for _, cells in columns.rows} if roles["label"] is not None else set()
    signed = "-1" in (*options.labels, *options.names) or (values - {""} > {"-1"} and not {"0", "1"} <= values)
    if all(map(missing, values)):  # the Hub's data sets mark a hidden label with -1
        roles["label"] = None
    at = {role: index for role, index in roles.items() if index is not None}
    lacks = {"text": lambda cell: not task.read_text(cell), "pair": lambda cell: not cell, "label": missing}
    faults = [next((role for role in at if lacks[role](cells[at[role]])), None) for _, cells in columns.rows]
    rows = [row for row, fault in zip(columns.rows, faults, strict=True) if not fault]
    if not rows:
        raise WorkbenchError(f"No row of {name} has a {' and a '.join(at)}. Add one example on each line.")
    for role, count in Counter(filter(None, faults)).items():
        what = {"pair": "second text", "label": "label that counts"}.get(role, role)
        table.notes.append(f"{count:,} of the {len(faults):,} rows of {name} hold no {what} and were skipped.")
    if options.labelled and len(at) < len(columns.names) and not options.sample:
        taken = ", ".join(f"{role} from {columns.names[index]!r}" for role, index in at.items())
        table.notes.append(f"Of the {len(columns.names)} columns of {name}, these were read: {taken}.")

    cells = {role: [row[index] for _, row in rows] for role, index in at.items()}
    texts = list(map(task.read_text, cells["text"]))
    mapping = {theirs: ours for theirs, ours in options.labels.items() if ours is not None}
    try:
        labels = task.read_labels(cells["label"], texts, options.names, mapping) if "label" in cells else None
    except BadLabel as bad:
        raise WorkbenchError(f"{table.unit} {rows[bad.index][0]} of {name} has {bad}") from None
    examples = Examples(texts=texts, pairs=cells.get("pair"), labels=labels)
    if len(rows) > options.max_rows and options.role == "evaluation":
        table.notes.append(f"Only a seeded sample of {options.max_rows:,} of the {len(rows):,} rows of {name} is used.")
    shuffle = options.role == "calibration" or len(rows) > options.max_rows
    return examples.shuffled(options.max_rows) if shuffle else examples
