"""Chooses how each linear weight is stored, from its zeros, and packs it for the kernel that reads it."""

from dataclasses import dataclass, field

import numpy as np

from workbench.core import Recipe, Weight
from workbench.quantize import int8
from workbench.quantize.calibrate import Ranges
from workbench.quantize.modules import rounded
from workbench.quantize.recipes import MIN_OUTPUTS, within
from workbench.targets.tvm.kernels import dense, integer, sparse
from workbench.targets.tvm.kernels.cpu import Cpu

# Times as a share of the dense float kernel's, at BERT's sizes.
SPARSE_COST = {16: 1.5, 8: 2.4, 1: 4.0}
"""The cost of a sparse kernel for each block height, if no block is empty."""
TRANSPOSE_COST = 0.1
INTEGER_COST = {"vnni": 0.3, "pairs": 0.6, "plain": 1.0}


@dataclass
class Packed:
    """A weight as one kernel takes it. `arrays` are in the order of that kernel's arguments."""

    report: Weight
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    height: int = 0
    """The height of a sparse weight's blocks, or 0 for a dense weight."""
    top: int = 0
    """The largest byte that a dense integer weight's inputs are rounded to."""


def best_blocks(weight: np.ndarray) -> tuple[float, int]:
    """Return the cost and the block height of the cheapest sparse layout."""
    used = weight.T != 0
    shares = {h: used.reshape(-1, h, len(weight)).any(1).mean() for h in SPARSE_COST if len(used) % h == 0}
    return min((float(share) * SPARSE_COST[h] + TRANSPOSE_COST, h) for h, share in shares.items())


def pack(
    cpu: Cpu, name: str, weight: np.ndarray, bias: np.ndarray, recipe: Recipe, ranges: Ranges | None, force: int = 0
) -> Packed:
    """Return `weight` (inputs by outputs) packed for its fastest kernel, or in blocks of height `force` if given."""
    inputs, outputs = weight.shape
    zeros = 1 - np.count_nonzero(weight) / weight.size
    as_int8 = recipe.quantize != "none" and outputs >= MIN_OUTPUTS and not within(name, recipe.keep_float)
    cost, height = best_blocks(weight) if zeros > 0.1 else (np.inf, 0)

    def report(layout: str, reason: str = "") -> Weight:
        return Weight(name=name, shape=(outputs, inputs), zeros=zeros, layout=layout, reason=reason)

    if (force and outputs % force == 0) or cost < (INTEGER_COST[cpu.dot] if as_int8 else 1):
        height = force or height
        values, scale = int8.rounded(weight, recipe) if as_int8 else (weight, np.ones(1, np.float32))
        arrays = dict(zip(("values", "index", "firsts"), sparse.compressed(values, height), strict=True))
        arrays["columns"] = np.stack(np.broadcast_arrays(scale.ravel(), bias))
        return Packed(report(f"{height}x1 blocks" if height > 1 else "scattered"), arrays, height=height)

    reason = "too few zeros for a sparse kernel to gain" if zeros > 0.01 else "no zeros to skip"
    if cost < 1:
        reason = "integer products are faster than skipping these zeros"
    if not as_int8:
        return Packed(report("dense", reason), {"panels": dense.panels(weight, cpu.tile(1, outputs)[1]), "bias": bias})
    integers, scale, bias, factors = rounded(weight, bias, ranges, recipe)
    arrays = {
        "gain": np.ones(inputs, np.float32) if factors is None else factors,
        "int8": integer.interleaved(integers, integer.tile(cpu, 1, outputs)[1]),
        "columns": np.stack([scale, scale * integers.sum(0), bias]).astype(np.float32),
    }
    # Without VNNI, pairs of products are added in 16 bits, so one of the two sides must give up a bit.
    wide = cpu.dot == "pairs" and (integers.min() < -64 or integers.max() > 64)
    return Packed(report("dense", reason), arrays, top=127 if wide else 255)
