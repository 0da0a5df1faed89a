"""Quantizes a PyTorch model as the recipe says, and writes it in one of PyTorch's formats."""

import inspect
from pathlib import Path

import torch

from workbench.core import Recipe
from workbench.models.loading import TaskModule, load, tensors
from workbench.quantize import modules
from workbench.targets.base import ExportRequest, Written
from workbench.targets.pytorch import PyTorch


def write(target: PyTorch, out: Path, request: ExportRequest, recipe: Recipe, calibration: Path | None) -> Written:
    """Write the model in the target's format, and its outline for Netron."""
    module = load(request.weights, request.task)
    inputs = request.inputs()
    if calibration:
        modules.quantize(module, recipe, request.task.inputs.load(calibration), target.format.LINEAR)
    batch = tensors(inputs.example())
    with torch.no_grad():
        paths = out / target.file, out / target.outline
        operators = target.format.write(with_input_names(module, list(batch)), batch, inputs.axes, *paths)
    return Written(files=(target.file,), layers=modules.bytes_by_layer(module.model), operators=operators)


def with_input_names(module: TaskModule, names: list[str]) -> TaskModule:
    """Return the module with these names on forward(). Both exporters copy them, so callers cannot mix up inputs."""

    def forward(self: TaskModule, *inputs: torch.Tensor, **others: torch.Tensor) -> torch.Tensor:
        return TaskModule.forward(self, *inputs, **others)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *names)]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module.names = names
    module.__class__ = type("Model", (TaskModule,), {"forward": forward})
    return module
