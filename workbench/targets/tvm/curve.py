"""Times a model in sparse TVM at several sparsities, each in turns with dense ONNX Runtime."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from workbench.core import Point, Recipe, report
from workbench.inputs import Runner
from workbench.measure.timing import race, speedup
from workbench.models.loading import load
from workbench.models.structure import prunable
from workbench.prune import strongest
from workbench.targets.base import ExportRequest
from workbench.targets.tvm import layouts
from workbench.targets.tvm.build import compile_programs, trace
from workbench.targets.tvm.kernels.cpu import Cpu
from workbench.targets.tvm.tvm_model import Model


def curve(
    out: Path, request: ExportRequest, dense: Runner, recipe: Recipe, shares: list[float], threads: int, seconds: float
) -> list[Point]:
    """Return a point for each share. The sparse kernel is used even where it loses, to show the break-even point."""
    module = load(request.weights, request.task)
    inputs = request.inputs()
    cpu = Cpu.named()
    names = set(prunable(module.model))
    traced = trace(module, inputs, request.lengths)
    batch = inputs.shaped([max(traced[0])])
    height = next(h for h in layouts.SPARSE_COST if recipe.block[0] % h == 0)
    points = []
    for index, share in enumerate(shares):

        def packer(name: str, weight: np.ndarray, bias: np.ndarray, share: float = share) -> layouts.Packed:
            if name not in names:
                return layouts.pack(cpu, name, weight, bias, recipe, None)
            kept = strongest(np.square(weight.T), recipe.block, share).T
            return layouts.pack(cpu, name, weight * kept, bias, recipe, None, height)

        with tempfile.TemporaryDirectory(dir=out, ignore_cleanup_errors=True) as folder:
            compile_programs(Path(folder), *traced, recipe, cpu, packer)
            report(f"timing at {share:.0%}", index / len(shares))
            ours, theirs = race([partial(run, batch) for run in (Model(folder, threads), dense)], seconds)
        times = {"sparse_ms": np.median(ours), "dense_ms": np.median(theirs)}
        points.append(Point(sparsity=share, speedup=speedup(ours, theirs), **times))
    return points
