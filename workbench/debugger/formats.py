"""How much error a layer's number format explains."""

import numpy as np
import onnx_ir as ir

from workbench.debugger.flow import operands
from workbench.debugger.rounding import ROUNDS
from workbench.graph.edit import is_constant, read, source
from workbench.measure.verification import TOLERANCE
from workbench.quantize import symmetric
from workbench.quantize.embeddings import DIGIT_VALUES
from workbench.quantize.int8 import REDUCED_RANGE

EXPLAINED = {32: TOLERANCE, 16: 0.02, 8: 0.05, 4: 0.3, 2: 0.6}
"""The error that weights of so many bits may always add to a layer.

Rounding adds 0.29 steps. At 8 bits, that allows for a largest weight that is 20 times the typical one. At 4 bits,
a group's largest is about 4 times the typical one, and the limit is twice what that costs. At 2 bits, the best
rounding of normal values is 34% off.
"""
FEWEST_WEIGHTS = 16
"""A constant with fewer numbers is part of a formula, and was not learned."""


def weight_bits(nodes: list[ir.Node]) -> int:
    """Return the width of the narrowest numbers that these nodes' weights are stored in, or that they cast to."""
    widths = [32]
    for node in nodes:
        if node.op_type in ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized"):
            widths.append(node.attributes.get_int("bits", 4))
        elif node.op_type == "Floor":
            widths.append(_unpacked_bits(node))
        elif node.op_type == "Cast" and node.attributes.get_int("to") in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
            widths.append(16)
        elif node.op_type in ROUNDS and is_constant(node.inputs[0]):  # as after training with quantization
            widths.append(8)
        for tensor in (value.const_value for value in operands(node) if is_constant(value)):
            if tensor.size >= FEWEST_WEIGHTS and tensor.dtype != ir.DataType.BOOL:
                widths.append(tensor.dtype.bitwidth)
    return min(bits for bits in EXPLAINED if bits >= min(widths))


def _unpacked_bits(floor: ir.Node) -> int:
    """Return the width of the weights that this node takes out of a packed embedding table, or 32 if it takes none.

    Anything else that is rounded down, such as a position's bucket, must not excuse a coarse table's error.
    """
    for bits, operator, constant in ((2, "Div", DIGIT_VALUES), (4, "Mul", np.array([1 / 16]))):
        shift = source(floor.inputs[0], operator)
        if (
            shift is not None
            and is_constant(shift.inputs[1])
            and np.array_equal(read(shift.inputs[1]).ravel(), constant)
        ):
            return bits
    return 32


def coarsest_int8_error(weight: np.ndarray) -> float:
    """Return the error of the crudest INT8 that tools make: one scale for a whole matrix, and the reduced range."""
    largest = max(-float(weight.min()), float(weight.max()))
    sample = weight[:: max(1, len(weight) // 256)].ravel()
    integers, scale = symmetric(np.append(sample, largest), REDUCED_RANGE, axis=None)
    return float(np.linalg.norm(integers[:-1] * scale - sample) / (np.linalg.norm(sample) or 1))
