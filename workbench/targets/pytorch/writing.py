"""Quantizes a PyTorch model as the recipe says, and writes it in one of PyTorch's formats."""

import inspect
import zipfile
from pathlib import Path

import torch

from workbench.core import Recipe
from workbench.models.loading import TaskModule, load, tensors
from workbench.quantize import modules
from workbench.targets.base import ExportRequest, Written
from workbench.targets.pytorch import PyTorch

MAX_KEPT_BYTES = 4096


def write(target: PyTorch, out: Path, request: ExportRequest, recipe: Recipe, calibration: Path | None) -> Written:
    """Write the model in the target's format, and its outline for Netron."""
    module, inputs = load(request.weights, request.task), request.inputs()
    if calibration:
        modules.quantize(module, recipe, request.task.inputs.load(calibration), target.format.LINEAR)
    batch = tensors(inputs.example())
    with torch.no_grad():
        operators = target.format.write(with_input_names(module, list(batch)), batch, inputs.axes, out / target.file)
    _write_outline(out / target.file, out / target.outline)
    return Written(files=(target.file,), layers=modules.bytes_by_layer(module.model), operators=operators)


def with_input_names(module: TaskModule, names: list[str]) -> TaskModule:
    """Return the module with these names on forward(). Both exporters copy them, so callers cannot mix up inputs."""

    def forward(self: TaskModule, *inputs: torch.Tensor, **others: torch.Tensor) -> torch.Tensor:
        return TaskModule.forward(self, *inputs, **others)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *names)]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module.names, module.__class__ = names, type("Model", (TaskModule,), {"forward": forward})
    return module


def _write_outline(path: Path, outline: Path) -> None:
    """Write a copy of the archive for Netron, with zeros for the weights, which compress to next to nothing."""
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(outline, "w", zipfile.ZIP_DEFLATED) as copy:
        for entry in archive.infolist():
            weights = entry.file_size > MAX_KEPT_BYTES and entry.filename[-1].isdigit()
            copy.writestr(entry.filename, bytes(entry.file_size) if weights else archive.read(entry))
