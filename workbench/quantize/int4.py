"""4-bit weights in groups, in the layout of the runtime's MatMulNBits."""

import numpy as np
import onnx_ir as ir

from workbench.core import Recipe
from workbench.core.progress import in_lanes
from workbench.graph.edit import CONTRIB, Builder, layer_of, read, replace
from workbench.quantize import four_bits, pack
from workbench.quantize.calibrate import Ranges

GROUP = 32
INT8_ARITHMETIC = 4
"""Lets the kernel round activations to 8 bits, with a scale for each group, which outliers hardly hurt."""


def grouped(weight: np.ndarray) -> np.ndarray:
    """Return an inputs-by-outputs weight as outputs by groups by GROUP, padded with zeros. Nothing is transposed in
    memory, since NumPy is several times quicker across groups than along such short ones."""
    return np.pad(weight, ((0, -len(weight) % GROUP), (0, 0))).reshape(-1, GROUP, weight.shape[1]).transpose(2, 0, 1)


def _packed(weight: ir.Value) -> tuple[np.ndarray, np.ndarray]:
    levels, scales = four_bits(grouped(read(weight)))
    return np.ascontiguousarray(pack(levels[..., 0::2], levels[..., 1::2])), np.ascontiguousarray(scales[..., 0])


def quantize(products: list[ir.Node], recipe: Recipe, ranges: dict[str, Ranges]) -> None:
    stored: dict[ir.Value, list[ir.Value]] = {}
    weights = list(dict.fromkeys(product.inputs[1] for product in products))
    packed = dict(zip(weights, in_lanes(_packed, weights), strict=True))
    for product in products:
        add, (x, weight), layer = Builder(product), product.inputs, layer_of(product)
        if weight not in stored:
            levels, scales = packed[weight]
            stored[weight] = [
                add.constant(levels, f"{layer}.weight.int4"),
                add.constant(scales, f"{layer}.weight.scale"),
            ]
        inputs, outputs = weight.const_value.shape
        options = {"K": inputs, "N": outputs, "bits": 4, "block_size": GROUP, "accuracy_level": INT8_ARITHMETIC}
        replace(product.outputs[0], add("MatMulNBits", x, *stored[weight], domain=CONTRIB, **options))
