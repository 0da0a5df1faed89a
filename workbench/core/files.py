"""Tells a file's content by a checksum, so that damage shows and a change of name, place or permissions does not."""

import zlib
from functools import lru_cache
from pathlib import Path


def checksum(path: Path) -> str:
    """Return the file's size and CRC-32. The file is read again only if the system says that it was touched."""
    about = path.stat()
    return _checksum(path, about.st_ino, about.st_size, about.st_mtime_ns, about.st_ctime_ns)


@lru_cache(maxsize=20_000)
def _checksum(path: Path, *state: int) -> str:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            crc = zlib.crc32(chunk, crc)
        return f"{file.tell()}-{crc:08x}"
