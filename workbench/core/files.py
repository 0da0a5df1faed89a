"""A run's files: their names, and a checksum that shows damage but no change of place or permissions."""

import re
import zlib
from functools import lru_cache
from pathlib import Path

NESTED = re.compile(r"(\d+_\w+)--(config\.json|model\.safetensors)")


def checksum(path: Path) -> str:
    """Return the file's size and CRC-32. The file is read again only if the system says that it was touched."""
    about = path.stat()
    return _checksum(path, about.st_ino, about.st_size, about.st_mtime_ns, about.st_ctime_ns)


@lru_cache(maxsize=20_000)
def _checksum(path: Path, *state: int) -> str:
    crc = 0
    with path.open("rb") as file:
        for chunk in iter(lambda: file.read(2**20), b""):
            crc = zlib.crc32(chunk, crc)
        return f"{file.tell()}-{crc:08x}"


def flat_name(folder: str, name: str) -> str:
    """Return the name under which a run keeps a file that is saved in a subfolder."""
    return f"{folder}--{name}"


def nested_name(name: str) -> str:
    """Return the path in a saved folder of one of a run's files."""
    found = NESTED.fullmatch(name)
    return "/".join(found.groups()) if found else name
