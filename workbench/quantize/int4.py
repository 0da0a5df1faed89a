"""4-bit weights in groups, in the layout of the runtime's MatMulNBits. The layers that need them get 8 bits."""

import math
from pathlib import Path

import numpy as np
import onnx_ir as ir

from workbench.core import Recipe
from workbench.core.progress import in_lanes
from workbench.graph.edit import CONTRIB, Builder, layer_of, read, replace, within
from workbench.quantize import four_bits, pack, symmetric
from workbench.quantize.calibrate import Ranges
from workbench.quantize.compensation import GROUP
from workbench.quantize.fp16 import to_fp16

WIDE_GROUP = 64
"""The group of 8-bit weights, which need fewer scales."""
INT8_ARITHMETIC = 4
"""Lets the kernel round activations to 8 bits, with a scale for each group, which outliers hardly hurt."""


def grouped(weight: np.ndarray, size: int = GROUP) -> np.ndarray:
    """Return an inputs-by-outputs weight as outputs by groups by `size`, padded with zeros. Nothing is transposed in
    memory, since NumPy is several times quicker across groups than along such short ones."""
    return np.pad(weight, ((0, -len(weight) % size), (0, 0))).reshape(-1, size, weight.shape[1]).transpose(2, 0, 1)


def _stored(product: ir.Node, recipe: Recipe, rounded: Path | None) -> tuple[int, np.ndarray, np.ndarray]:
    """Return the bits of a layer's integers, their bytes, and their scales."""
    layer = layer_of(product)
    weight = product.inputs[1]
    if within(layer, recipe.keep_8bit or ()):
        levels, scales = symmetric(grouped(read(weight), WIDE_GROUP), 127, -1)
        return 8, levels.view(np.uint8) ^ 128, to_fp16(scales[..., 0], layer)
    if rounded and (file := rounded / f"{layer}.npz").exists():
        with np.load(file) as found:
            levels = grouped(found["levels"].T)
            scales = found["scales"]
        levels = (levels + 8).view(np.uint8)
    else:
        levels, scales = four_bits(grouped(read(weight)))
    return 4, pack(levels[..., 0::2], levels[..., 1::2]), scales.reshape(len(scales), -1)


def zero_points(add: Builder, levels: ir.Value) -> ir.Value:
    """Return a zero point of 8 for each group of a 4-bit layer, two to a byte. Layers of one shape share the tensor.

    The operator assumes 8 anyway, but on Arm their absence selects a KleidiAI kernel that is less exact: it rounds
    activations with one scale for a whole token, which outliers do hurt, and it cuts the weights' scales to bfloat16.
    8-bit layers have no such kernel, and need none.
    """
    outputs, groups, _ = levels.const_value.shape
    shape = (outputs, math.ceil(groups / 2))
    eights = np.full(shape, 8, np.uint8)
    packed = pack(eights, eights)
    if add.graph is not add.main_graph:  # ONNX Runtime 1.19 gives wrong answers with zero points from an outer graph
        return add("Constant", value=ir.tensor(packed))
    name = f"zero_points.{shape[0]}x{shape[1]}"
    return add.graph.initializers.get(name) or add.constant(packed, name)


def _operands(product: ir.Node, bits: int, levels: np.ndarray, scales: np.ndarray) -> list[ir.Value]:
    """Store a layer's weights, and return their integers and their scales."""
    add = Builder(product)
    layer = layer_of(product)
    integers = add.constant(np.ascontiguousarray(levels), f"{layer}.weight.groups{bits}")
    scale = add.constant(np.ascontiguousarray(scales), f"{layer}.weight.scale")
    if scales.dtype == np.float16:
        scale = add("Cast", scale, to=ir.DataType.FLOAT)
    return [integers, scale]


def quantize(products: list[ir.Node], recipe: Recipe, ranges: dict[str, Ranges], rounded: Path | None = None) -> None:
    """Quantize these layers. `rounded` is the folder with the integers of those that were rounded with compensation."""
    first_readers = list({product.inputs[1]: product for product in reversed(products)}.values())
    results = list(in_lanes(lambda product: _stored(product, recipe, rounded), first_readers))
    stored = {}
    for product, (bits, levels, scales) in zip(first_readers, results, strict=True):
        stored[product.inputs[1]] = bits, _operands(product, bits, levels, scales)
    for product in products:
        x, weight = product.inputs
        bits, (integers, scale) = stored[weight]
        add = Builder(product)
        operands = [integers, scale, zero_points(add, integers)] if bits == 4 else [integers, scale]
        options = dict(zip("KN", weight.const_value.shape, strict=True))
        options |= {"bits": bits, "block_size": GROUP if bits == 4 else WIDE_GROUP, "accuracy_level": INT8_ARITHMETIC}
        replace(product.outputs[0], add("MatMulNBits", x, *operands, domain=CONTRIB, **options))
