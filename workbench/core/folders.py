"""A folder of data, or a zip of one. Either gives its files by name, and a zip is never unpacked to disk."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from workbench.core.errors import WorkbenchError

MAX_FOLDER_BYTES, MAX_FILES = 20 * 10**9, 200_000


def is_hidden(name: str) -> bool:
    """Return whether a file is one that the operating system or Jupyter put there."""
    return name.startswith((".", "__MACOSX")) or name.lower() in ("thumbs.db", "desktop.ini")


def files_in(folder: Path) -> list[str]:
    """Return the paths of a folder's files, relative to it and in order."""
    found: list[str] = []
    for place, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not is_hidden(name) and name != "workbench-runs"]
        found += [Path(place, name).relative_to(folder).as_posix() for name in names if not is_hidden(name)]
        if len(found) > MAX_FILES:
            raise WorkbenchError(f"{folder} holds more than {MAX_FILES:,} files. Give a sample of it.")
    return sorted(found)


@dataclass
class Folder:
    path: Path
    files: dict[str, Any]
    """Each file, under its path below the deepest folder that holds them all."""

    @property
    def name(self) -> str:
        return self.path.name

    def open(self, name: str) -> IO[bytes]:
        return self.files[name].open("rb")

    def find(self, *names: str) -> str | None:
        """Return the file that has the first of these names, in any letter case."""
        known = {name.lower(): name for name in self.files}
        return next((known[name] for name in names if name in known), None)


@contextmanager
def opened(path: Path) -> Iterator[Folder]:
    try:
        if path.is_dir():
            yield _folder(path, {name: path / name for name in files_in(path)})
            return
        with zipfile.ZipFile(path) as archive:
            entries = [x for x in archive.infolist() if not (x.is_dir() or any(map(is_hidden, x.filename.split("/"))))]
            if len(entries) > MAX_FILES or sum(x.file_size for x in entries) > MAX_FOLDER_BYTES:
                limits = f"{MAX_FILES:,} files or {MAX_FOLDER_BYTES // 10**9} GB"
                raise WorkbenchError(f"{path.name} unpacks to more than {limits}. Give a sample of it.")
            root = zipfile.Path(archive)
            yield _folder(path, {name: root / name for name in sorted(x.filename for x in entries)})
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise WorkbenchError(f"{path.name} cannot be read: {error}. Check that it is whole.") from None


def _folder(path: Path, files: dict[str, Any]) -> Folder:
    shared = os.path.commonprefix([name.split("/")[:-1] for name in files])  # noqa: RUF071 - of lists, not of letters
    return Folder(path.resolve(), {name.split("/", len(shared))[-1]: file for name, file in files.items()})
