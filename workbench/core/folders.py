"""A folder of data, or a zip of one. Either gives its files by name, and a zip is never unpacked to disk."""

import os
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from workbench.core.errors import WorkbenchError

MAX_FOLDER_BYTES = 20 * 10**9
MAX_FILES = 200_000
UTF8_FLAG = 0x800
"""The flag by which a zip's entry says that its name is UTF-8."""
UNIX_SYSTEMS = (3, 19)
"""The systems by which a zip's entry says that it was written on Linux or macOS."""


def is_hidden(name: str) -> bool:
    """Return whether a file is one that the operating system or Jupyter put there."""
    return name.startswith((".", "__MACOSX")) or name.lower() in ("thumbs.db", "desktop.ini")


def plain_name(path: str) -> str:
    """Return a path as every system would write it: with slashes, no ./ and each accented letter as one character."""
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", ".", ".."))


def files_in(folder: Path) -> list[str]:
    """Return the paths of a folder's files, relative to it and in order. Links are followed."""

    def fail(error: OSError) -> None:
        raise error

    found: list[str] = []
    for place, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        wanted = (name for name in folders if not is_hidden(name) and name != "workbench-runs")
        folders[:] = [name for name in wanted if not _leads_back(Path(place, name))]
        for path in (Path(place, name) for name in names if not is_hidden(name)):
            if not path.exists():
                raise WorkbenchError(f"{path} is a link to something that is not there. Mend it or remove it.")
            found.append(path.relative_to(folder).as_posix())
        if len(found) > MAX_FILES:
            raise WorkbenchError(f"{folder} holds more than {MAX_FILES:,} files. Give a sample of it.")
    return sorted(found)


def _leads_back(path: Path) -> bool:
    """Return whether a folder is a link to one that it lies in, so that following it would never end."""
    return path.is_symlink() and any(above.resolve().is_relative_to(path.resolve()) for above in path.parents)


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

    def below(self, place: str) -> "Folder":
        """Return the subfolder `place`, which is given with its closing slash."""
        inside = {name.removeprefix(place): file for name, file in self.files.items() if name.startswith(place)}
        return Folder(self.path, inside)


@contextmanager
def opened(path: Path) -> Iterator[Folder]:
    try:
        if path.is_dir():
            yield _folder(path, {plain_name(name): path / name for name in files_in(path)})
            return
        with zipfile.ZipFile(path) as archive:
            yield _folder(path, _files_of(archive, path.name))
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise WorkbenchError(f"{path.name} cannot be read: {error}. Check that it is whole.") from None


def _files_of(archive: zipfile.ZipFile, name: str) -> dict[str, zipfile.Path]:
    entries = {_name_of(entry, name): entry for entry in archive.infolist() if not entry.filename.endswith(("/", "\\"))}
    entries = {path: entry for path, entry in entries.items() if not any(map(is_hidden, path.split("/")))}
    if len(entries) > MAX_FILES or sum(entry.file_size for entry in entries.values()) > MAX_FOLDER_BYTES:
        limits = f"{MAX_FILES:,} files or {MAX_FOLDER_BYTES // 10**9} GB"
        raise WorkbenchError(f"{name} unpacks to more than {limits}. Give a sample of it.")
    return {path: zipfile.Path(archive, entry.filename) for path, entry in entries.items()}


def _name_of(entry: zipfile.ZipInfo, archive: str) -> str:
    """Return an entry's path. Linux and macOS write UTF-8 without saying so, which zipfile reads as cp437."""
    if entry.flag_bits & UTF8_FLAG or entry.create_system not in UNIX_SYSTEMS:
        return plain_name(entry.filename)
    try:
        return plain_name(entry.orig_filename.encode("cp437").decode("utf-8"))
    except UnicodeError:
        raise WorkbenchError(
            f"The name {entry.filename!r} in {archive} is not UTF-8. Give the folder itself."
        ) from None


def _folder(path: Path, files: dict[str, Any]) -> Folder:
    shared = os.path.commonprefix([name.split("/")[:-1] for name in files])  # noqa: RUF071 - of lists, not of letters
    return Folder(path.resolve(), {name.split("/", len(shared))[-1]: files[name] for name in sorted(files)})
