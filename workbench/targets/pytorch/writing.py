"""Quantizes a PyTorch model as the recipe says, and writes it in one of PyTorch's formats."""

import inspect
import zipfile
from pathlib import Path
from types import ModuleType

import torch

from workbench.core import Recipe
from workbench.models.loading import TaskModule, load, tensors
from workbench.quantize import modules
from workbench.targets.base import ExportRequest, Written

SMALL = 4096


def write(
    form: ModuleType, file: Path, outline: Path, request: ExportRequest, recipe: Recipe, calibration: Path | None
) -> Written:
    """Write the model, and its outline for Netron. `form` is `traced` or `exported`."""
    module, inputs = load(request.weights, request.task), request.inputs()
    if calibration:
        modules.quantize(module, recipe, request.task.inputs.load(calibration), form.LINEAR)
    batch = tensors(inputs.example())
    with torch.no_grad():
        operators = form.write(named(module, list(batch)), batch, inputs.axes, file)
    _outline(file, outline)
    return Written(files=(file.name,), layers=modules.bytes_by_layer(module.model), operators=operators)


def named(module: TaskModule, names: list[str]) -> TaskModule:
    """Both exporters name the file's inputs after forward()'s, and a name keeps a caller from mixing up their order."""

    def forward(self: TaskModule, *inputs: torch.Tensor, **others: torch.Tensor) -> torch.Tensor:
        return TaskModule.forward(self, *inputs, **others)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *names)]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module.names, module.__class__ = names, type("Model", (TaskModule,), {"forward": forward})
    return module


def _outline(path: Path, outline: Path) -> None:
    """The archive for Netron, with zeros for the weights, which compress to next to nothing."""
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(outline, "w", zipfile.ZIP_DEFLATED) as copy:
        for entry in archive.infolist():
            weights = entry.file_size > SMALL and entry.filename[-1].isdigit()
            copy.writestr(entry.filename, bytes(entry.file_size) if weights else archive.read(entry))
