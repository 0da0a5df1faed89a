"""Writes TorchScript by tracing, and reads it."""

import zipfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from workbench.inputs import Axes
from workbench.quantize.modules import PackedLinear, choose_engine
from workbench.targets.pytorch.cleaning import clean_in_place

MAX_KEPT_BYTES = 4096
LINEAR = PackedLinear


def _require(x: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    if x.size(axis) != size:
        raise ValueError(f"This model was exported for a size of {size} on axis {axis} only, and got {x.size(axis)}.")
    return x


def write(module: Any, example: dict[str, torch.Tensor], axes: Axes, path: Path, outline: Path) -> Counter[str]:
    """Write the trace and return its operator counts. A trace accepts any shape, so each fixed axis gets a check."""
    name, first = next(iter(example.items()))
    fixed = [(axis, size) for axis, size in enumerate(first.shape[:2]) if axis not in axes[name]]
    require = torch.jit.script(_require)

    def guard(_: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        checked = inputs[0]
        for axis, size in fixed:
            checked = require(checked, axis, size)
        return checked, *inputs[1:]

    module.register_forward_pre_hook(guard)
    traced = torch.jit.trace(module, tuple(example.values()), check_trace=False)
    with path.open("wb") as file:
        torch.jit.save(traced, file)
    clean_in_place(path)  # PyTorch cannot be told to leave out the paths of the source files
    _write_outline(path, outline)
    return Counter(node.kind() for node in traced.inlined_graph.nodes() if not node.kind().startswith("prim::"))


def read(path: Path) -> tuple[Callable[..., Any], list[str]]:
    """Return a function of the inputs in order, and their names. Loading can run code that the file holds."""
    choose_engine()
    with path.open("rb") as file:
        module = torch.jit.load(file, map_location="cpu").eval()
    return module, [x.name for x in module.forward.schema.arguments[1:] if not x.has_default_value()]


def _write_outline(path: Path, outline: Path) -> None:
    """Write a copy of the archive for Netron, with zeros for the weights, which compress to next to nothing."""
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(outline, "w", zipfile.ZIP_DEFLATED) as copy:
        for entry in archive.infolist():
            weights = entry.file_size > MAX_KEPT_BYTES and entry.filename[-1].isdigit()
            copy.writestr(entry.filename, bytes(entry.file_size) if weights else archive.read(entry))
