"""A run's zeros: where they are, and from what sparsity on skipping them pays."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from workbench import preparing
from workbench.errors import WorkbenchError
from workbench.recipe import Recipe
from workbench.run import Job, Point
from workbench.steps import Steps
from workbench.targets import TARGETS

SPARSITIES = (0.0, 0.5, 0.75, 0.9, 0.95)


def patterns(steps: Steps, job: Job, recipe: Recipe) -> "Patterns":
    if job.model.kind == "onnx":
        raise WorkbenchError("The zeros are read from a PyTorch model. Give the checkpoint in place of the .onnx file.")
    weights = preparing.prepare(steps, job, recipe).weights
    found = steps.stage("Finding the zeros", "compress.prune.patterns:record", weights, job.task, torch=True)
    return Patterns(found.folder / "patterns.npz", found.result["widths"])


class Patterns(Mapping[str, np.ndarray]):
    """For each linear layer, outputs by inputs, true where a weight is not zero. Kept as bits until it is asked for."""

    def __init__(self, path: Path, widths: dict[str, int]) -> None:
        with np.load(path) as bits:
            self._bits, self._widths = dict(bits), widths

    def __getitem__(self, layer: str) -> np.ndarray:
        return np.unpackbits(self._bits[layer], axis=1, count=self._widths[layer]).astype(bool)

    def __iter__(self) -> Iterator[str]:
        return iter(self._widths)

    def __len__(self) -> int:
        return len(self._widths)


def curve(steps: Steps, job: Job, block: tuple[int, int], sparsities: Sequence[float]) -> list[Point]:
    shares = sorted({Recipe(prune="block", sparsity=share).sparsity for share in sparsities})
    onnx, length = TARGETS["onnx"], preparing.timing_length(steps, job)
    sparse = preparing.prepare(steps, job, Recipe(target="tvm", lengths=(length,), block=block).resolved())
    dense = preparing.prepare(steps, job, Recipe().resolved())
    rival = onnx.compress(steps, dense, onnx.export(steps, dense))
    steps.rest()  # TVM needs the room that the ONNX exporter has taken
    inputs = (job.model, job.task, sparse.example, rival, sparse.recipe, shares, job.threads)
    found = steps.stage("Compiling each sparsity", "targets.tvm.curve:measure", *inputs, torch=True, per_cpu=True)
    return [Point(**point) for point in found.result["points"]]
