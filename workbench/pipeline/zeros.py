"""A run's zeros: where they are, and from what sparsity on skipping them pays."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core import Job, Point, Recipe, Source, WorkbenchError
from workbench.engine import Output, stage
from workbench.pipeline.exporting import export, quantize, request_for
from workbench.pipeline.loading import load
from workbench.pipeline.transforming import transform
from workbench.targets import ExportRequest, Written
from workbench.targets.onnx import Onnx
from workbench.tasks import Task
from workbench.workspace import Session

SPARSITIES = (0.0, 0.5, 0.75, 0.9, 0.95)
TIMING_SECONDS = 1.0


class Patterns(Mapping[str, np.ndarray]):
    """For each linear layer, outputs by inputs, true where a weight is not zero. Kept as bits until it is asked for."""

    def __init__(self, path: Path, widths: dict[str, int]) -> None:
        with np.load(path) as bits:
            self._bits = dict(bits)
            self._widths = widths

    def __getitem__(self, layer: str) -> np.ndarray:
        return np.unpackbits(self._bits[layer], axis=1, count=self._widths[layer]).astype(bool)

    def __iter__(self) -> Iterator[str]:
        return iter(self._widths)

    def __len__(self) -> int:
        return len(self._widths)


def patterns(session: Session, job: Job, recipe: Recipe) -> Patterns:
    if job.model.is_graph:
        raise WorkbenchError("The zeros are read from a PyTorch model. Give the checkpoint in place of the .onnx file.")
    model = transform(session, load(session, job, recipe))
    found = find_zeros(session, model.weights, model.task)
    return Patterns(found.folder / "patterns.npz", found.widths)


class Zeros(Output):
    widths: dict[str, int]


@stage("Finding the zeros", torch=True)
def find_zeros(out: Path, source: Source, task: Task) -> Zeros:
    from workbench.models import loading, structure

    weights = structure.linear_weights(loading.load(source, task).model)
    bits: dict[str, Any] = {name: np.packbits(weight != 0, axis=1) for name, weight in weights.items()}
    np.savez(out / "patterns.npz", **bits)
    return Zeros(widths={name: weight.shape[1] for name, weight in weights.items()})


def curve(session: Session, job: Job, block: tuple[int, int], sparsities: Sequence[float]) -> list[Point]:
    """Return the latency of sparse TVM at each sparsity, beside that of dense ONNX Runtime."""
    shares = sorted({Recipe(prune="block", sparsity=share).share_removed for share in sparsities})
    dense = load(session, job, Recipe().resolved())
    sparse = load(session, job, Recipe(target="tvm", lengths=(dense.timed_length,), block=block).resolved())
    rival = quantize(session, dense, export(session, dense))
    request = request_for(session, sparse)
    return time_sparsities(session, request, rival, sparse.recipe, shares, job.threads, TIMING_SECONDS).points


class Curve(Output):
    points: list[Point]


@stage("Compiling each sparsity", torch=True, timed=True)
def time_sparsities(
    out: Path, request: ExportRequest, dense: Written, recipe: Recipe, shares: list[float], threads: int, seconds: float
) -> Curve:
    from workbench.targets.tvm.curve import curve

    return Curve(points=curve(out, request, Onnx().load(dense.folder, threads), recipe, shares, threads, seconds))
