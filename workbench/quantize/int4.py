"""4-bit weights in groups, in the layout of the runtime's MatMulNBits. The layers that need them get 8 bits."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from workbench.core import Recipe
from workbench.core.progress import in_lanes
from workbench.graph.edit import CONTRIB, Builder, layer_of, read, replace, within
from workbench.quantize import INT4_ZERO_POINT, four_bits, pack, symmetric, unsigned
from workbench.quantize.calibrate import Ranges
from workbench.quantize.compensation import GROUP
from workbench.quantize.fp16 import to_fp16

WIDE_GROUP = 64
"""The group of 8-bit weights, which need fewer scales."""
INT8_ARITHMETIC = 4
"""Lets the kernel round activations to 8 bits, with a scale for each group, which outliers hardly hurt."""


class Packed(NamedTuple):
    """A weight in the layout of MatMulNBits."""

    bits: int
    integers: np.ndarray  # (outputs, groups, bytes of a group), unsigned
    scales: np.ndarray  # (outputs, groups)


def grouped(weight: np.ndarray, size: int = GROUP) -> np.ndarray:
    """Turn a weight of shape (inputs, outputs) into (outputs, groups, size), padded with zeros.

    Nothing is transposed in memory, since NumPy is several times quicker across groups than along such short ones.
    """
    inputs, outputs = weight.shape
    padding = -inputs % size
    padded = np.pad(weight, ((0, padding), (0, 0)))
    groups = padded.reshape(-1, size, outputs)
    return groups.transpose(2, 0, 1)


def _round_and_pack(product: ir.Node, recipe: Recipe, rounded: Path | None) -> Packed:
    """Round a layer's weight to nearest, unless the folder `rounded` has its integers already."""
    layer = layer_of(product)
    weight = product.inputs[1]
    if within(layer, recipe.keep_8bit or ()):
        integers, scales = symmetric(grouped(read(weight), WIDE_GROUP), 127, axis=-1)
        return Packed(8, unsigned(integers), to_fp16(scales[..., 0], layer))

    file = rounded / f"{layer}.npz" if rounded else None
    if file and file.exists():
        with np.load(file) as compensated:
            signed = grouped(compensated["levels"].T)
            scales = compensated["scales"]
        integers = (signed + INT4_ZERO_POINT).view(np.uint8)
    else:
        integers, scales = four_bits(grouped(read(weight)))
    two_to_a_byte = pack(integers[..., 0::2], integers[..., 1::2])
    return Packed(4, two_to_a_byte, scales.reshape(len(scales), -1))


def zero_points(add: Builder, integers: ir.Value) -> ir.Value:
    """Return a zero point of 8 for each group of a 4-bit layer, two to a byte. Layers of one shape share the tensor.

    The operator assumes 8 anyway, but on Arm their absence selects a KleidiAI kernel that is less exact: it rounds
    activations with one scale for a whole token, which outliers do hurt, and it cuts the weights' scales to bfloat16.
    8-bit layers have no such kernel, and need none.
    """
    outputs, groups, _ = integers.const_value.shape
    shape = (outputs, math.ceil(groups / 2))
    eights = np.full(shape, INT4_ZERO_POINT, np.uint8)
    packed = pack(eights, eights)
    if add.graph is not add.main_graph:  # ONNX Runtime 1.19 gives wrong answers with zero points from an outer graph
        return add("Constant", value=ir.tensor(packed))
    name = f"zero_points.{shape[0]}x{shape[1]}"
    return add.graph.initializers.get(name) or add.constant(packed, name)


def _store(product: ir.Node, packed: Packed) -> tuple[ir.Value, ir.Value]:
    """Put a layer's weights into the graph, and return their integers and their float32 scales."""
    add = Builder(product)
    layer = layer_of(product)
    integers = add.constant(np.ascontiguousarray(packed.integers), f"{layer}.weight.groups{packed.bits}")
    scales = add.constant(np.ascontiguousarray(packed.scales), f"{layer}.weight.scale")
    if packed.scales.dtype == np.float16:
        scales = add("Cast", scales, to=ir.DataType.FLOAT)
    return integers, scales


def quantize(products: list[ir.Node], recipe: Recipe, ranges: dict[str, Ranges], rounded: Path | None = None) -> None:
    """Quantize these layers. `rounded` is the folder with the integers of those that were rounded with compensation."""
    first_readers: dict[ir.Value, ir.Node] = {}  # a weight that several products share is rounded and stored once
    for product in products:
        first_readers.setdefault(product.inputs[1], product)
    results = in_lanes(lambda product: _round_and_pack(product, recipe, rounded), list(first_readers.values()))
    packed = dict(zip(first_readers, results, strict=True))
    stored = {weight: _store(product, packed[weight]) for weight, product in first_readers.items()}

    for product in products:
        add = Builder(product)
        x, weight = product.inputs
        inputs, outputs = weight.const_value.shape
        integers, scales = stored[weight]
        bits = packed[weight].bits
        operands = [x, integers, scales]
        if bits == 4:
            operands.append(zero_points(add, integers))
        group = GROUP if bits == 4 else WIDE_GROUP
        options = {"K": inputs, "N": outputs, "bits": bits, "block_size": group, "accuracy_level": INT8_ARITHMETIC}
        replace(product.outputs[0], add("MatMulNBits", *operands, domain=CONTRIB, **options))
