"""The stage that times a model in sparse TVM at several sparsities, each in turns with dense ONNX Runtime."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from workbench.cache import Entry
from workbench.compress.prune.masks import strongest
from workbench.compress.prune.surgery import prunable
from workbench.measure.timing import race, speedup
from workbench.progress import report
from workbench.recipe import Recipe
from workbench.run import Point, Source
from workbench.targets import TARGETS
from workbench.targets.tvm import layouts
from workbench.targets.tvm.build import compile_programs, trace
from workbench.targets.tvm.kernels.cpu import Cpu
from workbench.tasks.inputs import load_inputs
from workbench.tasks.model import load

SECONDS = 1.0


def measure(
    out: Path, model: Source, task: str, example: Entry, onnx: Entry, recipe: Recipe, shares: list[float], threads: int
) -> dict[str, Any]:
    """The sparse kernel is used even where it loses, or there would be no break-even point to see."""
    module, inputs, cpu = load(model, task), load_inputs(example.folder), Cpu.named()
    names, traced = set(prunable(module.model)), trace(module, inputs, recipe)
    batch, rival = inputs.shaped([max(traced[0])]), TARGETS["onnx"].load(onnx.folder, threads)
    height, points = next(h for h in layouts.SPARSE_COST if recipe.block[0] % h == 0), []
    for index, share in enumerate(shares):

        def packer(name: str, weight: np.ndarray, bias: np.ndarray, share: float = share) -> layouts.Packed:
            if name not in names:
                return layouts.pack(cpu, name, weight, bias, recipe, None)
            kept = strongest(np.square(weight.T), recipe.block, share).T
            return layouts.pack(cpu, name, weight * kept, bias, recipe, None, height)

        with tempfile.TemporaryDirectory(dir=out, ignore_cleanup_errors=True) as folder:
            compile_programs(Path(folder), *traced, recipe, cpu, packer)
            report(f"timing at {share:.0%}", index / len(shares))
            ours, theirs = race(
                [partial(x, batch) for x in (TARGETS["tvm"].load(Path(folder), threads), rival)], SECONDS
            )
        times = {"sparse_ms": np.median(ours), "dense_ms": np.median(theirs)}
        points.append(Point(sparsity=share, speedup=speedup(ours, theirs), **times))
    return {"points": points}
