"""Accounts for an export's bytes."""

import zlib
from collections import Counter
from pathlib import Path

from workbench.cache import Entry
from workbench.measure.parts import PARTS, part_of
from workbench.progress import track

CHUNK = 2**22


def by_part(layers: dict[str, int], total: int) -> dict[str, int]:
    """What is not a layer's weights, such as the graph itself, counts as "other"."""
    parts: Counter[str] = Counter()
    for layer, size in layers.items():
        parts[part_of(layer)] += size
    parts["other"] += total - parts.total()
    return {part: parts[part] for part in PARTS}


def compressed(out: Path, built: Entry) -> dict[str, int]:
    """The size after deflate, which zip and gzip use, at its fastest level."""
    packer, size = zlib.compressobj(1), 0
    for name in built.result["files"]:
        path = built.folder / name
        with path.open("rb") as file:
            size += sum(len(packer.compress(file.read(CHUNK))) for _ in track(range(0, path.stat().st_size, CHUNK)))
    return {"bytes": size + len(packer.flush())}
