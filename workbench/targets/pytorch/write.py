"""The stage that quantizes a PyTorch model as the recipe says, and writes it in one of PyTorch's formats."""

import inspect
import zipfile
from pathlib import Path
from typing import Any

import torch

from workbench.cache import Entry
from workbench.compress import modules
from workbench.recipe import Recipe
from workbench.run import Source
from workbench.targets import TARGETS
from workbench.tasks.inputs import load_inputs
from workbench.tasks.model import Module, load, tensors

SMALL = 4096


def write(
    out: Path, name: str, model: Source, task: str, example: Entry, recipe: Recipe, calibration: Entry
) -> dict[str, Any]:
    target: Any = TARGETS[name]
    module, inputs = load(model, task), load_inputs(example.folder)
    modules.quantize(module, recipe, load_inputs(calibration.folder), target.format.LINEAR)
    batch = tensors(inputs.example())
    with torch.no_grad():
        operators = target.format.write(named(module, list(batch)), batch, inputs.axes, out / target.file)
    _outline(out / target.file, out / target.outline)
    return {"files": [target.file], "layers": modules.bytes_by_layer(module.model), "operators": operators}


def named(module: Module, names: list[str]) -> Module:
    """Both exporters name the file's inputs after forward()'s, and a name keeps a caller from mixing up their order."""

    def forward(self: Module, *inputs: torch.Tensor, **others: torch.Tensor) -> torch.Tensor:
        return Module.forward(self, *inputs, **others)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *names)]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module.names, module.__class__ = names, type("Model", (Module,), {"forward": forward})
    return module


def _outline(path: Path, outline: Path) -> None:
    """The archive for Netron, with zeros for the weights, which compress to next to nothing."""
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(outline, "w", zipfile.ZIP_DEFLATED) as copy:
        for entry in archive.infolist():
            weights = entry.file_size > SMALL and entry.filename[-1].isdigit()
            copy.writestr(entry.filename, bytes(entry.file_size) if weights else archive.read(entry))
