"""Reads relevance judgements: on each line a query's id, a document's id and a grade, and perhaps other columns."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import islice
from typing import NamedTuple

from workbench.core import WorkbenchError
from workbench.inputs.labels import NUMBER

MAX_LINES = 2_000_000
SAMPLE_LINES = 1000
HEADER = (
    r"(q|query|question|topic)(id|no|number)|qid|query|topic",
    r"(d|p|doc|document|corpus|passage)(id|no|number)|doc|document",
    r"(relevance)?(score|grade|label|rating|judge?ment)|rel|relevance|relevant",
)
"""Patterns for the names of the three columns, in lower case and letters only."""
Line = tuple[int, list[str]]


class Layout(NamedTuple):
    """The index of each column that is read."""

    query: int
    document: int
    grade: int


def read(lines: Iterable[tuple[int, str]], file: str, query_ids: Collection[str]) -> dict[str, dict[str, int]]:
    """Return the grade of each query's relevant documents."""
    rows = _rows(lines, file)
    # A title and a header come before the first line that names a query or ends in a grade.
    start = next((at for at, (_, cells) in enumerate(rows) if _is_judgement(cells, query_ids)), len(rows))
    above = [cells for _, cells in rows[:start]]
    named = next(filter(None, map(_named_layout, above)), None)
    body = [(number, cells) for number, cells in rows[start:] if cells not in above]
    if not body:
        raise WorkbenchError(f"No line of {file} is a query's id, a document's id and a grade.")
    layout = named or _layout_by_content([cells for _, cells in body[:SAMPLE_LINES]], file, query_ids)

    found: dict[str, dict[str, int]] = {}
    for number, cells in body:
        if len(cells) <= max(layout) or not all(cells[column] for column in layout):
            raise WorkbenchError(f"Line {number} of {file} lacks a query's id, a document's id or a grade.")
        query, document, written = (cells[column] for column in layout)
        grade = _whole_number(written)
        if grade is None:
            raise WorkbenchError(f"Line {number} of {file} has the grade {written[:60]!r}. Give a whole number.")
        if grade > 0:
            found.setdefault(query, {})[document] = grade
    return found


def _rows(lines: Iterable[tuple[int, str]], file: str) -> list[Line]:
    """Split the lines at the separator that most of them have, or else at spaces as TREC does."""
    numbered = list(islice(lines, MAX_LINES + 1))
    if len(numbered) > MAX_LINES:
        raise WorkbenchError(f"{file} has more than {MAX_LINES:,} lines. Give a sample of it.")
    sample = [line for _, line in numbered[:SAMPLE_LINES]]
    separator = next((mark for mark in "\t;,|" if 2 * sum(mark in line for line in sample) > len(sample)), None)
    rows = []
    for number, line in numbered:
        try:
            parts = next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if separator else line.split()
        except csv.Error as error:
            raise WorkbenchError(f"Line {number} of {file} cannot be read: {error}.") from None
        cells = [part.strip() for part in parts]
        if any(cells):
            rows.append((number, cells))
    return rows


def _whole_number(cell: str) -> int | None:
    if not NUMBER.fullmatch(cell):
        return None
    value = float(cell.replace(",", "."))
    return int(value) if value.is_integer() else None


def _is_judgement(cells: list[str], query_ids: Collection[str]) -> bool:
    filled = [cell for cell in cells if cell]
    if filled == [str(index) for index in range(len(filled))]:  # pandas numbers the columns that have no names
        return False
    names_a_query = len(filled) > 1 and any(cell in query_ids for cell in filled)
    return names_a_query or (len(filled) > 2 and bool(NUMBER.fullmatch(filled[-1])))


def _named_layout(cells: list[str]) -> Layout | None:
    """Return the columns that a header names, or None if these cells do not name all three."""
    names = [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]
    columns = []
    for pattern in HEADER:
        matches = [index for index, name in enumerate(names) if re.fullmatch(pattern, name)]
        if not matches:
            return None
        columns.append(max(matches, key=lambda index: names[index].endswith("id")))  # query_id wins over query
    return Layout(*columns)


def _layout_by_content(rows: list[list[str]], file: str, query_ids: Collection[str]) -> Layout:
    """Return the columns of a file whose header, if it has one, does not say which is which."""
    unclear = WorkbenchError(
        f"Cannot tell which columns of {file} hold the query's id, the document's id and the grade. "
        "Give it a header with the names query-id, corpus-id and score."
    )
    width = Counter(map(len, rows)).most_common(1)[0][0]
    columns = zip(*(cells for cells in rows if len(cells) == width), strict=True)
    values = {index: set(column) for index, column in enumerate(columns) if any(column)}
    if len(values) < 3:
        raise unclear
    # Ids that are numbers may be a query's and a document's alike, so the usual order wins where it can be right.
    of_queries = [index for index, cells in values.items() if 2 * sum(x in query_ids for x in cells) > len(cells)]
    query = next(iter(of_queries or values))
    others = [index for index in values if index != query]
    if len(others) > 2:
        second = values[others[0]]
        third = values[others[1]]
        if second <= {"0", "Q0"} or len(second) < len(third):  # TREC's form has an unused second column
            others.pop(0)
    numeric = [index for index in others if any(NUMBER.fullmatch(cell) for cell in values[index])]
    if len(others) > 2 and numeric not in ([others[1]], others[:2]):
        raise unclear
    # There are fewer grades than documents. Of two columns that are alike, the grade is the later one.
    grade = min(reversed(numeric or others[-1:]), key=lambda index: len(values[index]))
    document = next(index for index in others if index != grade)
    return Layout(query, document, grade)
