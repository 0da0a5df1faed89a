"""4-bit weights in groups, in the layout of the runtime's MatMulNBits."""

import numpy as np
import onnx_ir as ir

from workbench.core import Recipe, track
from workbench.graph.edit import CONTRIB, Builder, layer_of, read, replace
from workbench.quantize import four_bits, pack
from workbench.quantize.calibrate import Ranges

GROUP = 32
INT8_ARITHMETIC = 4
"""Lets the kernel round activations to 8 bits, with a scale for each group, which outliers hardly hurt."""


def grouped(weight: np.ndarray) -> np.ndarray:
    """Reshape an inputs-by-outputs weight to outputs by groups by GROUP, padded with zeros."""
    return np.pad(weight.T, ((0, 0), (0, -len(weight) % GROUP))).reshape(weight.shape[1], -1, GROUP)


def quantize(products: list[ir.Node], recipe: Recipe, ranges: dict[str, Ranges]) -> None:
    stored: dict[ir.Value, list[ir.Value]] = {}
    for product in track(products):
        add, (x, weight), layer = Builder(product), product.inputs, layer_of(product)
        if weight not in stored:
            levels, scales = four_bits(grouped(read(weight)))
            stored[weight] = [
                add.constant(pack(levels[..., 0::2], levels[..., 1::2]), f"{layer}.weight.int4"),
                add.constant(scales[..., 0], f"{layer}.weight.scale"),
            ]
        inputs, outputs = weight.const_value.shape
        options = {"K": inputs, "N": outputs, "bits": 4, "block_size": GROUP, "accuracy_level": INT8_ARITHMETIC}
        replace(product.outputs[0], add("MatMulNBits", x, *stored[weight], domain=CONTRIB, **options))
