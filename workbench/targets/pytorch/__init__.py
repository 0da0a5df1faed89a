"""PyTorch's own two formats. The module is quantized first, and then exported."""

from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.cache import Entry
from workbench.recipe import Recipe
from workbench.steps import Steps
from workbench.targets.base import Order, Target, quantization

if TYPE_CHECKING:
    import numpy as np

    from workbench.measure.verify import Runner
    from workbench.tasks.tokens import Batch


class PyTorch(Target):
    outline = "graph.pt"
    backend: str
    """The module beside this one that writes and reads the format."""

    def export(self, steps: Steps, order: Order) -> Entry:
        return self._write(steps, f"Exporting to {self.title}", order, Recipe().resolved())

    def compress(self, steps: Steps, order: Order, exported: Entry) -> Entry:
        if order.recipe.quantize == "none" and order.recipe.embeddings == "fp32":
            return exported
        return self._write(steps, "Quantizing", order, quantization(order.recipe))

    def _write(self, steps: Steps, title: str, order: Order, recipe: Recipe) -> Entry:
        calibration = order.example if recipe.quantize == "none" else order.calibration
        inputs = (self.name, order.weights, order.job.task, order.example, recipe, calibration)
        return steps.stage(title, "targets.pytorch.write:write", *inputs, torch=True)

    @property
    def format(self) -> Any:
        return import_module(f"{__name__}.{self.backend}")

    def open(self, path: Path, threads: int) -> "Runner":
        from workbench.targets.pytorch.running import runner

        return runner(*self.format.read(path))

    def inputs(self, path: Path) -> dict[str, str | None]:
        return dict.fromkeys(self.format.read(path)[1])

    def intermediates(self, path: Path, batch: "Batch") -> "Iterable[np.ndarray]":
        from workbench.targets.pytorch.running import intermediates

        return intermediates(self.open(path, 1), batch)

    def profile(self, folder: Path, batch: "Batch", threads: int, scratch: Path) -> dict[str, Any]:
        from workbench.targets.pytorch.running import time_operators

        return {"operators": time_operators(self.load(folder, threads), batch)}


class TorchScript(PyTorch):
    name, title, file, backend = "torchscript", "TorchScript", "model.pt", "traced"
    about = "For torch.jit.load."
    attempt = "torch.jit.save(torch.jit.trace(module, inputs, check_trace=False), io.BytesIO())"


class TorchExport(PyTorch):
    name, title, file, backend = "torch-export", "torch.export", "model.pt2", "exported"
    outline = "graph.pt2"
    about = "For torch.export.load."
    attempt = "torch.export.save(torch.export.export(module, inputs), io.BytesIO())"
