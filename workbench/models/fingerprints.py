"""Tells whether a model is still the same: which of a folder's files make the model, and what they hold."""

import hashlib
import mmap
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import IO, NamedTuple

from workbench.core import Source, WorkbenchError
from workbench.engine import digest

CHAT_TEMPLATES = "additional_chat_templates/*.jinja"
MODEL_FILE = re.compile(
    r"(.*config|modules|pruning|tokenizer.*|special_tokens_map|added_tokens|.*vocab.*|.*\.index)\.json"
    r"|(.*vocab.*|merges)\.txt|.*\.(safetensors|bin|model|codes)"
)
RARER_FILE = re.compile(
    r".*\.(jinja|tiktoken|spm|tokenizer)|dict\.txt|(config_.*|tekken|emoji|byte_maps|normalizer|word_.*)\.json"
    r"|chat_template\.json|model_head\.pkl"
)
TRAINING_STATE = ("training_args", "optimizer", "scheduler")
LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f])")
"""How an ONNX file names a weights file: this key, the name's length, and then the name."""
SETTLED_SECONDS = 2
"""File times can be this coarse, so a newer file could change again without its times showing it."""


class Contents(NamedTuple):
    sha256: str
    weights_files: set[str]
    """The files that an ONNX graph keeps its weights in."""


_READ: dict[tuple[int, ...], Contents] = {}


def model_files(folder: Path) -> list[Path]:
    everything = (*folder.iterdir(), *folder.glob("[0-9]_*/*"), *folder.glob(CHAT_TEMPLATES))
    files = [path for path in everything if path.stem not in TRAINING_STATE]
    return [path for path in files if MODEL_FILE.fullmatch(path.name) or RARER_FILE.fullmatch(path.name)]


def hashes(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    """Return the hash of each of these files that lies in the folder, by its path from there."""
    inside = (path for path in files if path.is_relative_to(folder) and path.is_file())
    return {path.relative_to(folder).as_posix(): contents(path).sha256 for path in inside}


def contents(path: Path) -> Contents:
    """Return what a file holds. An untouched file is read only once."""
    stat = path.stat()
    key = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if key in _READ:
        return _READ[key]
    settled = time.time() - stat.st_ctime > SETTLED_SECONDS
    is_graph = path.suffix.lower() == ".onnx" and stat.st_size > 0
    try:
        with path.open("rb") as file:
            weights_files = _weights_files(file) if is_graph else set()
            found = Contents(hashlib.file_digest(file, "sha256").hexdigest(), weights_files)
    except OSError as error:
        raise WorkbenchError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None
    if settled:
        _READ[key] = found
    return found


def _weights_files(graph: IO[bytes]) -> set[str]:
    """Search the bytes, since `onnx.load` would bring up to 2 GB of inline weights into the notebook's process."""
    names = set()
    with mmap.mmap(graph.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for key in LOCATION.finditer(data):
            length = ord(key[1])
            names.add(data[key.end() : key.end() + length].decode(errors="replace"))
    return names


def fingerprint_by_times(source: Source) -> str:
    """Return the fingerprint that runs stored by version 0.1.0 have, which is made of the files' sizes and times."""
    place = source.folder / source.file
    files = {path for path in source.folder.iterdir() if MODEL_FILE.fullmatch(path.name)}
    if source.file:
        files |= {path for path in source.folder.iterdir() if path.name.startswith(place.stem)}
    else:
        files |= {path for path in source.folder.glob("[0-9]_*/*") if MODEL_FILE.fullmatch(path.name)}
    stats = [(path.name, path.stat()) for path in sorted(files) if path.is_file()]
    return digest(str(place.resolve()), [(name, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for name, x in stats])
