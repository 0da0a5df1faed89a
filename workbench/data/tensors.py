"""Keeps a module's data in the workspace. It may be tensors, or an iterable of batches such as a DataLoader."""

import hashlib
import io
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core import Examples, Finding, WorkbenchError
from workbench.data import Data

MAX_BYTES = 2 * 10**9
LABELS = ("labels", "label")
FORMS = "Give a tensor, a pair of inputs and labels, a dict of tensors by name, or an iterable of such batches."


def read(data: Data, example: Mapping[str, Any], limit: int, folder: Path) -> tuple[Examples, list[Finding]]:
    """Write the first `limit` rows to a zip in `folder`, one at a time. `example` has the module's inputs by name."""
    shapes = {name: _array(x)[:1] for name, x in example.items() if hasattr(x, "shape")}
    rows = _rows(data, shapes)
    checksums = []
    labels: list[Any] = []
    content = hashlib.sha256()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        partial = Path(scratch, "rows.zip")
        with zipfile.ZipFile(partial, "w") as archive:
            for inputs, label in islice(rows, limit):
                file = io.BytesIO()
                np.savez(file, **inputs)
                archive.writestr(f"row {len(labels) + 1}", file.getvalue())
                content.update(file.getvalue())
                checksums.append(zlib.crc32(file.getvalue()))
                labels.append(label)
                if len(labels) * file.tell() > MAX_BYTES:
                    break
        if not labels:
            raise WorkbenchError(f"The data has no rows. {FORMS}")
        path = partial.replace(folder / f"{content.hexdigest()[:20]}.zip")
    names = [f"row {number + 1}" for number in range(len(labels))]
    found = Examples(texts=names, labels=None if None in labels else labels, folder=path, checksums=checksums)
    if next(rows, None) is None:
        return found, []
    note = f"Only the first {len(names):,} rows are used. Shuffle them if they are sorted by label."
    return found, [Finding.info("data", note)]


def _array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise WorkbenchError(f"The data holds a {type(value).__name__}, where the module takes tensors. {FORMS}")
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array


def _require_alike(name: str, given: np.ndarray, example: np.ndarray) -> None:
    is_float = example.dtype.kind == "f"
    free_axes = 2 if not is_float or example.ndim == 3 else 1  # a sequence may have another length
    same_shape = given.ndim == example.ndim and given.shape[free_axes:] == example.shape[free_axes:]
    if not same_shape or (given.dtype.kind == "f") != is_float:
        kinds = [f"{each.dtype} of shape {each.shape[1:]}" for each in (given, example)]
        raise WorkbenchError(f"A row's {name} is {kinds[0]} in the data, but {kinds[1]} in example_inputs.")


def _rows(data: Data, example: dict[str, np.ndarray]) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield each row's inputs by name, and its label or None."""
    ranks = [np.ndim(x) if hasattr(x, "shape") else -1 for x in data[:9]] if isinstance(data, list | tuple) else []
    # A list of tensors is one batch where it is the module's inputs and perhaps labels, and otherwise several.
    together = ranks[: len(example)] == [x.ndim for x in example.values()] and len(ranks) <= len(example) + 1
    several = isinstance(data, list) and len(ranks) > len(example) and len(set(ranks)) == 1
    whole = (together and not several) or isinstance(data, Mapping) or type(data).__name__ in ("Tensor", "ndarray")
    for batch in [data] if whole else data:
        if isinstance(batch, Mapping):
            label = next((batch[name] for name in LABELS if name in batch and name not in example), None)
        else:
            parts = list(batch) if isinstance(batch, list | tuple) else [batch]
            batch = dict(zip(example, parts, strict=False))
            label = next(iter(parts[len(example) :]), None)
        missing = [name for name in example if name not in batch]
        if missing:
            raise WorkbenchError(f"The data lacks the module's input {missing[0]}. {FORMS}")
        inputs = {name: _array(batch[name]) for name in example}
        labels = None if label is None else _array(label)
        if all(inputs[name].ndim == x.ndim - 1 for name, x in example.items()):  # one row, as a Dataset gives it
            inputs = {name: x[None] for name, x in inputs.items()}
            labels = None if labels is None else labels[None]
        for name, x in example.items():
            _require_alike(name, inputs[name], x)
        counts = {len(np.atleast_1d(x)) for x in (*inputs.values(), labels) if x is not None}
        if len(counts) > 1:
            raise WorkbenchError(f"The tensors of one batch have {sorted(counts)} rows. Give them equally many.")
        for row in range(counts.pop()):
            arrays = {name: x[row].astype(example[name].dtype) for name, x in inputs.items()}
            yield arrays, None if labels is None else labels[row].tolist()
