"""Finds a table's header, and the columns that hold the text, a second text and the label."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from workbench.core import WorkbenchError
from workbench.data import ReadOptions
from workbench.data.table import Row, Table
from workbench.inputs.labels import NUMBER, lookup

TEXT = re.compile(r"(review|comment)?(text|sentence|review|comment|content|tweet|message|body|input|phrase)s?[a1]?")
PAIR = re.compile(r"(text|sentence)(b|2|pair)")
PAIRS = (
    *((first, second) for first in ("question", "query") for second in ("context", "passage", "document", "sentence")),
    ("question1", "question2"),
    ("premise", "hypothesis"),
)
INDEX = re.compile(r"|id|idx|index|no|nr|unnamed0")
DATE = re.compile(r"\d[-/.]\d\d?[-/.]\d|\d:\d\d|[ ,-](19|20)\d\d\b")
NO_WORD = re.compile(
    r"\d+[年月日]|(?<![!-~])[!-~]*\d[!-~]*|\b(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    r"|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?|(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?"
    r"|[ap]m|at|utc|gmt|true|false)\b",
    re.I,
)
"""The parts of dates, times, amounts and codes such as A-1023."""
TOTAL = re.compile(r"((grand |sub)?totals?( rows| count)?|sum|(?P<word>average|mean|count))[ :]*(\d[\d.,]*)?", re.I)
SAMPLE_ROWS = 1000
TITLE_ROWS = 20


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


def _named_roles(cells: list[str], wanted: ReadOptions) -> dict[str, list[int]]:
    """Return the columns that these names suggest for each role. Plain `text` and `label` win over other names."""
    task = wanted.task
    header = [_normalise(cell) for cell in cells]

    def matching(*patterns: str | re.Pattern[str]) -> list[int]:
        for pattern in patterns:
            found = [index for index, cell in enumerate(header) if cell and re.fullmatch(pattern, cell)]
            if found:
                return found
        return []

    roles = {"text": matching(task.reader.text_column, "text", TEXT), "pair": matching(task.reader.pair_column, PAIR)}
    both = next((names for names in PAIRS if set(names) <= set(header)), None)
    if both and (task.reader.needs_pair or "text" not in header):
        roles["text"], roles["pair"] = map(matching, both)
    return roles | {"label": matching("label", task.scorer.label_column) if task.scorer.label_column else []}


def _find_header(table: Table, wanted: ReadOptions) -> int | None:
    """Return the index of the row that names the columns, or None if there is none."""
    if table.named or wanted.header_row == 0:
        return 0 if table.named else None
    rows = [cells for _, cells in table.rows[:SAMPLE_ROWS]]
    requested = {_normalise(name) for name in wanted.columns.values() if name and not name.isdigit()}
    known = {name.casefold() for name in (*wanted.names, *wanted.labels)}
    familiar: list[int] = []
    for cells in rows[:TITLE_ROWS]:
        words = ["" if cell.casefold() in known else _normalise(cell) for cell in cells]
        count = sum(map(bool, _named_roles(words, wanted).values())) + 2 * len(requested.intersection(words))
        familiar.append(count if count > 1 or not familiar else 0)  # further down, one such word may be a text
    if any(familiar):
        return familiar.index(max(familiar))
    filled = [cell for cell in rows[0] if cell]
    if len(rows) > 1 and filled == [str(index) for index in range(len(filled))]:
        return 0  # pandas numbers the columns that have no names
    for column in zip(*rows, strict=True):  # a column of labels or scores starts below the header
        counts = Counter(column)
        numeric = sum(bool(NUMBER.fullmatch(cell)) for cell in counts) > max(2, len(column) / 2)
        fits = [x and (counts[x] > 1 or x.casefold() in known or (numeric and NUMBER.fullmatch(x))) for x in column]
        top = next((index for index, fit in enumerate(fits[:TITLE_ROWS]) if fit), 0)
        below = list(filter(None, column[top:]))
        headers = [index for index in range(top) if _is_header(rows[index], column[index], below)]
        if headers and sum(map(bool, fits)) >= 0.7 * len(below):
            # The last such row is below any title, but one with a sentence in it may be an example with a bad label.
            return max(headers, key=lambda i: (all(0 < len(x.split()) < 4 or "?" in x for x in rows[i]), i))
    pairs = list(zip(rows[0], zip(*rows[1:], strict=True), strict=False))
    fresh = all(cell.casefold() not in known and cell not in below for cell, below in pairs)
    return 0 if fresh and any(_is_header(rows[0], *pair) for pair in pairs) else None


def _is_header(cells: list[str], name: str, below: Sequence[str]) -> bool:
    """Return whether a row has no numbers, and is all short names or has a name that is unlike the cells below it."""
    longest = max(len(cell.split()) for cell in below)
    unlike = all(map(NUMBER.fullmatch, below)) or (longest < 4 and len(name.split()) > longest + 1)
    short = all(len(cell.split()) <= 4 for cell in cells)
    return bool(name) and len(cells) > 1 and (unlike or short) and not any(map(NUMBER.fullmatch, cells))


def _body(table: Table, header: int | None) -> list[Row]:
    """Return the rows of examples, without a title, a header or closing totals. Refuse rows that are too wide."""
    first = [] if header is None else table.rows[header][1]
    rows = [row for row in table.rows[header or 0 :] if row[1] != first]  # files get joined, headers and all
    while len(rows) > 1 and len(rows[-1][1]) > 1:
        word, *rest = filter(None, rows[-1][1])
        total = TOTAL.fullmatch(word)
        if not total or not all(re.match(r"[-=\d]", cell) for cell in rest):
            break
        if total["word"] and any(set(rest) <= set(cells) for _, cells in rows[:-1]):
            break  # "Average" with an ordinary label is a review
        number, _ = rows.pop()
        table.notes.append(f"{table.unit} {number} of {table.name} was taken for a total, and left out.")
    if not rows:
        raise WorkbenchError(f"{table.name} has a header and no rows. Add one example on each line.")
    ends = [_filled_width(cells) for _, cells in rows]
    usual = Counter(ends).most_common(1)[0][0]
    width = _filled_width(first) or max(ends[0], usual)
    for (number, _), end in zip(rows, ends, strict=True):
        if end > width and table.unit == "Line":
            raise WorkbenchError(
                f"Line {number} of {table.name} has {end} columns where the table has {width}. "
                "Put quotes around a text that contains the separator, and give each column a name."
            )
    return rows


def _filled_width(cells: list[str]) -> int:
    return max((place for place, cell in enumerate(cells, 1) if cell), default=0)


def _column_names(header: list[str]) -> list[str]:
    """Return a name for each column: its number if it has none, and with its number if that name is taken."""
    names = []
    for index, cell in enumerate(header):
        name = cell or str(index + 1)
        taken = header[:index] if cell else header
        names.append(f"{name} ({index + 1})" if name in taken else name)
    return names


def find_columns(table: Table, wanted: ReadOptions) -> Columns:
    task = wanted.task
    top = _find_header(table, wanted)
    number, first = (0, [""] * len(table.rows[0][1])) if top is None else table.rows[top]
    rows = _body(table, top)
    suggested = _named_roles(first, wanted)
    if top or (top == 0 and not table.named and not any(suggested.values())):
        table.notes.append(f"{table.unit} {number} of {table.name} was taken for the header. header_row= changes that.")
    names = _column_names(first)

    takes = {
        "text": True,
        "pair": bool(task.reader.prompts[1]),
        "label": wanted.labelled and bool(task.scorer.label_column),
    }
    try:
        given = {role: name for role, name in wanted.columns.items() if takes[role]}
        chosen = {role: _column_index(name, names, table.name) if name else None for role, name in given.items()}
    except WorkbenchError:
        if wanted.role == "evaluation":
            raise
        chosen = {}  # the choice was made for the other file
    columns = list(zip(*(cells for _, cells in rows[:SAMPLE_ROWS]), strict=True))
    settled = dict(chosen)
    unclear = []
    for role, indices in suggested.items():
        indices = [index for index in indices if index not in chosen.values()]
        indices = _known_labels(indices, columns, wanted) if role == "label" else indices
        if role not in chosen and (indices or not takes[role]):
            settled[role] = indices[0] if len(indices) == 1 else None
            if len(indices) > 1 and takes[role]:
                unclear.append(role)
    ids = [index for index, name in enumerate(first) if top is not None and INDEX.fullmatch(_normalise(name))]
    taken = {*settled.values(), *ids}
    free = [index for index, column in enumerate(columns) if index not in taken and any(column)]
    free = [index for index in free if not _is_row_number(columns[index])]
    undated = [index for index in free if not all(map(_is_date, columns[index]))]
    free = undated if undated or "text" in settled else free[:1]  # texts may only look like dates
    problem = " and the ".join(unclear) or _assign_by_content(settled, free, columns, wanted)
    roles = {role: settled.get(role) if takes[role] else None for role in takes}
    if problem:
        cause = f"Cannot tell which columns of {table.name} hold the {problem}."
        if roles["text"] is None and not any(_may_be_text(column, wanted) for column in columns):
            cause = f"No column of {table.name} seems to hold the text: there are only dates, numbers, codes or labels."
        problem = (
            f"{cause} They are {', '.join(names[:20])}. "
            f"Choose them under Data, or with columns={{'text': ..., 'label': ...}} or --columns."
        )
    return Columns(names, rows, roles, problem, number)


def _assign_by_content(
    roles: dict, free: list[int], columns: Sequence[Sequence[str]], wanted: ReadOptions
) -> str | None:
    """Assign the free columns to the open roles by their content. Return the role that stays unclear, if any."""
    task = wanted.task

    def size(index: int) -> int:
        return sum(map(len, set(columns[index])))

    def prose(index: int) -> bool:
        """Return whether most cells are several words, and not a name such as Mary Ann Smith."""
        several = [x for x in columns[index] if " " in x and not (x.istitle() and x.count(" ") < 3)]
        return len(several) > len(columns[index]) / 2 and sum(map(len, columns[index])) > 12 * len(set(columns[index]))

    texts = [index for index in free if prose(index) and _has_words(columns[index])]
    worded = [index for index in free if _may_be_text(columns[index], wanted)]
    if "text" not in roles and task.reader.text_comes_first and len(worded) == 2:
        roles["text"] = worded[0]
    elif "text" not in roles:
        ranked = sorted(texts or worded, key=size)[-2:]
        lopsided = len(ranked) == 2 and size(ranked[1]) > (3 if texts else 1.5) * size(ranked[0])
        # Two texts are a pair if they are alike in length and always there. Without prose, one column must stand out.
        paired = "pair" not in roles and not lopsided and all(all(columns[index]) for index in texts)
        sure = (paired or task.reader.needs_pair or wanted.role != "evaluation") if texts else lopsided
        most_texts = 3 if task.reader.long_pair else 2
        if not ranked or (len(ranked) == 2 and not sure) or len(texts) > most_texts:
            return "text"
        texts = ranked if task.reader.long_pair and texts else texts
        roles["text"] = texts[0] if texts and ("pair" not in roles) else ranked[-1]
        if len(texts) == 2 and "pair" not in roles:
            roles["pair"] = texts[1]
    elif "pair" not in roles and task.reader.needs_pair and len(texts) == 1:
        roles["pair"] = texts[0]
    if roles["text"] is None or (task.reader.needs_pair and wanted.role == "evaluation" and roles.get("pair") is None):
        return " and the ".join(task.reader.prompts).lower() if task.reader.needs_pair else "text"
    left = [index for index in free if index not in roles.values() and (task.scorer.long_labels or index not in texts)]
    if "label" not in roles and left:
        left = _known_labels(left, columns, wanted)
        roles["label"] = left[0] if len(left) == 1 else None
        return "label" if len(left) > 1 else None
    return None


def _has_words(column: Sequence[str]) -> bool:
    """Return whether at least half of the filled cells hold a word that is no part of a date, an amount or a code."""
    rests = [NO_WORD.sub("", cell[:200]) for cell in column if cell]
    worded = sum(any(map(str.isalpha, rest)) for rest in rests)
    return worded > 0 and 2 * worded >= len(rests)


def _may_be_text(column: Sequence[str], wanted: ReadOptions) -> bool:
    return _has_words(column) and not _are_labels(column, wanted)


def _are_labels(column: Sequence[str], wanted: ReadOptions) -> bool:
    return any(column) and None not in lookup(list(filter(None, column)), wanted.names, {}).values()


def _known_labels(indices: list[int], columns: Sequence[Sequence[str]], wanted: ReadOptions) -> list[int]:
    """Return those of the columns that hold the model's own labels, or all of them if none does."""
    return [index for index in indices if _are_labels(columns[index], wanted)] or indices


def _is_date(cell: str) -> bool:
    return not cell or bool(len(re.findall(r"[^\W\d]{2,}", cell)) < 5 and len(cell) < 40 and DATE.search(cell))


def _column_index(name: str, names: list[str], table: str) -> int:
    """Return the index of a column that is given by its name, or by its number counting from 1."""
    for options in (names, [_normalise(x) for x in names], [str(index + 1) for index in range(len(names))]):
        for key in (name, _normalise(name)):
            if key in options:
                return options.index(key)
    raise WorkbenchError(f"{table} has no column {name!r}. Its columns are {', '.join(names[:20])}.")


def _is_row_number(column: Sequence[str]) -> bool:
    return len(column) > 5 and any(list(column) == list(map(str, range(n, n + len(column)))) for n in (0, 1))
