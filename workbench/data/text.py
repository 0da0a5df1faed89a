"""Turns a file's bytes into text: as UTF-8, or in the encoding that the user names."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from workbench.core import WorkbenchError

HOW_TO_NAME = "Save it as UTF-8, or name its encoding with encoding='cp1252', with --encoding or in the Data tab."
MAX_LINE = 10_000_000
BYTE_ORDER_MARK = "\ufeff"


def read_text(file: IO[bytes], name: str, encoding: str | None) -> str:
    """Return the whole text, with every kind of line ending as a newline."""
    with _decoded(file, name, encoding) as text:
        return _checked(text.read(), name, encoding)


def read_lines(file: IO[bytes], name: str, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line that is not blank, without holding the whole file."""
    with _decoded(file, name, encoding) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE), ""), 1):
            line = _checked(line, name, encoding).rstrip("\n")
            if line.strip():
                yield number, line


@contextmanager
def _decoded(file: IO[bytes], name: str, encoding: str | None) -> Iterator[IO[str]]:
    try:
        text = io.TextIOWrapper(file, encoding or "utf-8")
    except LookupError:
        raise WorkbenchError(f"There is no text encoding {encoding!r}. Give one such as cp1252 or utf-16.") from None
    try:
        with text:
            yield text
    except UnicodeError:
        raise _not_text(name, encoding) from None


def _checked(text: str, name: str, encoding: str | None) -> str:
    if "\0" in text:
        raise _not_text(name, encoding)
    return text.removeprefix(BYTE_ORDER_MARK)


def _not_text(name: str, encoding: str | None) -> WorkbenchError:
    return WorkbenchError(f"{name} is not text in the encoding {encoding or 'UTF-8'}. {HOW_TO_NAME}")
