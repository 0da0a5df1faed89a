"""Finds a table's header, and the columns that hold the text, a second text and the label."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from workbench.core import WorkbenchError
from workbench.data import ReadOptions
from workbench.data.table import Row, Table
from workbench.tasks.labels import NUMBER

TEXT = re.compile(r"(review|comment)?(text|sentence|review|comment|content|tweet|message|body|input|phrase)s?[a1]?")
PAIR = re.compile(r"(text|sentence)(b|2|pair)")
PAIRS = (
    *((first, second) for first in ("question", "query") for second in ("context", "passage", "document", "sentence")),
    ("question1", "question2"),
    ("premise", "hypothesis"),
)
INDEX = re.compile(r"|id|idx|index|no|nr|unnamed0")
SAMPLE_ROWS = 1000


@dataclass
class Columns:
    names: list[str]
    """The names in the header, or "1", "2" and so on if there is none."""
    rows: list[Row]
    roles: dict[str, int | None]
    problem: str | None = None
    """Why the roles are not settled, if they are not."""
    header_row: int = 0


def _normalise(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def find_columns(table: Table, wanted: ReadOptions) -> Columns:
    task, first = wanted.task, table.rows[0][1]
    header = [_normalise(cell) for cell in first]

    def matching(pattern: str | re.Pattern[str]) -> int | None:
        return next((index for index, cell in enumerate(header) if cell and re.fullmatch(pattern, cell)), None)

    roles = {"text": matching(task.text_column or TEXT), "pair": matching(PAIR), "label": matching(task.label_column)}
    roles["text"] = matching(TEXT) if roles["text"] is None else roles["text"]
    if both := next((names for names in PAIRS if set(names) <= set(header)), None):
        roles["text"], roles["pair"] = map(header.index, both)
    requested = {_normalise(name) for name in wanted.columns.values() if name and not name.isdigit()} & set(header)
    familiar = [header[index] for index in roles.values() if index is not None]
    named = table.named or bool(requested) or bool(set(familiar) - {_normalise(name) for name in wanted.names})
    if wanted.header_row == 0 and not table.named:
        named, roles = False, dict.fromkeys(roles)
    elif not named:
        roles = dict.fromkeys(roles)
        if named := _looks_like_header(table.rows[:SAMPLE_ROWS], wanted):
            table.notes.append(f"The first row of {table.name} was taken for a header.")
    rows = [row for row in table.rows if row[1] != first] if named else table.rows  # files get joined, headers and all
    if not rows:
        raise WorkbenchError(f"{table.name} has a header and no rows. Add one example on each line.")
    names = [cell if named and cell else str(index + 1) for index, cell in enumerate(first)]

    takes = {"text": True, "pair": bool(task.prompts[1]), "label": wanted.labelled and bool(task.label_column)}
    try:
        given = {role: name for role, name in wanted.columns.items() if takes[role]}
        chosen = {role: _column_index(name, names, table.name) if name else None for role, name in given.items()}
    except WorkbenchError:
        if wanted.role == "evaluation":
            raise
        chosen = {}  # the choice was made for the other file
    found = {role: index for role, index in roles.items() if index is not None and index not in chosen.values()}
    settled = found | chosen
    settled |= {role: None for role in ("pair", "label") if not takes[role] and role not in found}
    columns = list(zip(*(cells for _, cells in rows[:SAMPLE_ROWS]), strict=True))
    ids = [i for i, column in enumerate(columns) if (named and INDEX.fullmatch(header[i])) or _is_row_number(column)]
    free = [index for index in range(len(columns)) if index not in settled.values() and index not in ids]
    problem = _assign_by_content(settled, free, columns, wanted)
    roles = {role: settled.get(role) if takes[role] else None for role in takes}
    if problem:
        problem = (
            f"Cannot tell which columns of {table.name} hold the {problem}. They are {', '.join(names[:20])}. "
            f"Choose them under Data, or with columns={{'text': {names[0]!r}, ...}} or --columns."
        )
    return Columns(names, rows, roles, problem, table.rows[0][0] if named else 0)


def _assign_by_content(
    roles: dict, free: list[int], columns: Sequence[Sequence[str]], wanted: ReadOptions
) -> str | None:
    """Assign the free columns to the open roles by their content. Return the role that stays unclear, if any."""
    task = wanted.task

    def size(index: int) -> int:
        return sum(map(len, columns[index]))

    def prose(index: int) -> bool:
        column = columns[index]
        return sum(" " in cell for cell in column) > len(column) / 2 and size(index) > 12 * len(set(column)) > 0

    texts = [index for index in free if prose(index)]
    if "text" not in roles:
        if len(texts) > 2 + task.long_pair or not free:
            return "text"
        texts = sorted(texts, key=size)[-2:] if task.long_pair else texts
        roles["text"] = texts[0] if texts else max(free, key=size)
        if len(texts) == 2 and "pair" not in roles:
            roles["pair"] = texts[1]
    elif "pair" not in roles and task.needs_pair and len(texts) == 1:
        roles["pair"] = texts[0]
    if roles["text"] is None or (task.needs_pair and wanted.role == "evaluation" and roles.get("pair") is None):
        return " and the ".join(task.prompts).lower() if task.needs_pair else "text"
    left = [index for index in free if index not in roles.values() and (task.long_labels or index not in texts)]
    if "label" not in roles and left:
        roles["label"] = left[0] if len(left) == 1 else None
        return "label" if len(left) > 1 else None
    return None


def _column_index(name: str, names: list[str], table: str) -> int:
    """Return the index of a column that is given by its name, or by its number counting from 1."""
    for options in (names, [_normalise(x) for x in names], [str(index + 1) for index in range(len(names))]):
        for key in (name, _normalise(name)):
            if key in options:
                return options.index(key)
    raise WorkbenchError(f"{table} has no column {name!r}. Its columns are {', '.join(names[:20])}.")


def _is_row_number(column: Sequence[str]) -> bool:
    return len(column) > 5 and any(list(column) == list(map(str, range(n, n + len(column)))) for n in (0, 1))


def _looks_like_header(rows: list[Row], wanted: ReadOptions) -> bool:
    """Return whether the first row looks like a header: short cells that are no numbers or labels and never recur."""
    first, known = rows[0][1], {name.casefold() for name in (*wanted.names, *wanted.labels)}
    if len(rows) < 2 or len(first) < 2 or any(NUMBER.fullmatch(x) or x.casefold() in known for x in first):
        return False
    columns = list(zip(*(cells for _, cells in rows[1:]), strict=True))
    return all(len(x.split()) <= 4 and x not in column for x, column in zip(first, columns, strict=True))
