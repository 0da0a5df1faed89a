"""The library's weights. They stay out of the compiled code, in one archive that all lengths share."""

import hashlib
import zipfile
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.core import Weight
from workbench.targets.tvm.layouts import Packed

Stored = tuple[str, tuple[int, ...], str]
"""An array's name in the archive, its shape and its type."""
Packer = Callable[[str, np.ndarray, np.ndarray], Packed]


class Weights:
    """Writes each array to the archive as it comes, so that memory holds one packed weight at a time."""

    def __init__(self, archive: zipfile.ZipFile, packer: Packer, quantizes_table: Callable[[str, Any], bool]) -> None:
        self._archive = archive
        self._packer = packer
        self.quantizes_table = quantizes_table
        self._stored: dict[bytes, Stored] = {}
        self._linears: dict[bytes, tuple[Packed, list[Stored]]] = {}
        self.bytes_by_layer: Counter[str] = Counter()

    @property
    def reports(self) -> list[Weight]:
        return [packed.report for packed, _ in self._linears.values()]

    def store(self, layer: str, role: str, array: np.ndarray) -> Stored:
        key = _digest(array)
        if key not in self._stored:
            name = f"{layer}.{role}.{len(self._stored)}"
            with self._archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, np.ascontiguousarray(array))
            self._stored[key] = name, array.shape, array.dtype.name
            self.bytes_by_layer[layer] += array.nbytes
        return self._stored[key]

    def linear(self, layer: str, weight: np.ndarray, bias: np.ndarray, transposes: int) -> tuple[Packed, list[Stored]]:
        key = layer.encode() + _digest(weight.T) + _digest(bias)
        if key not in self._linears:
            packed = self._packer(layer, weight, bias)
            stored = [self.store(layer, role, array) for role, array in packed.arrays.items()]
            size = sum(array.nbytes for array in packed.arrays.values())
            report = packed.report.model_copy(update={"transposes": transposes, "size_bytes": size})
            self._linears[key] = Packed(report, {}, packed.height, packed.top), stored
        return self._linears[key]


def _digest(array: np.ndarray) -> bytes:
    content = hashlib.sha256(f"{array.shape}{array.dtype}".encode())
    content.update(np.ascontiguousarray(array).data)
    return content.digest()
