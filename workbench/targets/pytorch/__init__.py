"""PyTorch's own two formats. The module is quantized first, and then exported."""

from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import numpy as np

from workbench.core import Recipe
from workbench.core.errors import Finding as Finding
from workbench.targets.base import ExportRequest, Profile, Target, Written
from workbench.tasks import Batch, Runner
from workbench.tasks.inputs import Inputs as Inputs


class PyTorch(Target):
    @property
    @abstractmethod
    def format(self) -> ModuleType:
        """The file beside this one that writes and reads the format."""

    def export(self, out: Path, request: ExportRequest) -> Written:
        return self.quantize(out, request, Written(), Recipe().resolved(), None)

    def quantize(
        self, out: Path, request: ExportRequest, exported: Written, recipe: Recipe, calibration: Path | None
    ) -> Written:
        from workbench.targets.pytorch.writing import write

        return write(self.format, out / self.file, out / self.outline, request, recipe, calibration)

    def open(self, path: Path, threads: int) -> Runner:
        from workbench.targets.pytorch.running import runner

        return runner(*self.format.read(path))

    def inputs(self, path: Path) -> dict[str, str | None]:
        return dict.fromkeys(self.format.read(path)[1])

    def intermediates(self, path: Path, batch: Batch) -> Iterable[np.ndarray]:
        from workbench.targets.pytorch.running import intermediates

        return intermediates(self.open(path, 1), batch)

    def profile(self, folder: Path, batch: Batch, threads: int, scratch: Path) -> Profile:
        from workbench.targets.pytorch.running import time_operators

        return Profile(operators=time_operators(self.load(folder, threads), batch))


class TorchScript(PyTorch):
    name, title, file, outline = "torchscript", "TorchScript", "model.pt", "graph.pt"
    about = "For torch.jit.load."
    attempt = "torch.jit.save(torch.jit.trace(module, inputs, check_trace=False), io.BytesIO())"

    @property
    def format(self) -> ModuleType:
        from workbench.targets.pytorch import traced

        return traced


class TorchExport(PyTorch):
    name, title, file, outline = "torch-export", "torch.export", "model.pt2", "graph.pt2"
    about = "For torch.export.load."
    attempt = "torch.export.save(torch.export.export(module, inputs), io.BytesIO())"

    @property
    def format(self) -> ModuleType:
        from workbench.targets.pytorch import exported

        return exported
