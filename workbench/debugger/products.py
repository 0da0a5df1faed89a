"""Finds a graph's linear layers and convolutions, in any of the forms that exporters and quantizers give them.

Such a node, which multiplies activations by weights, is called a product here.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from workbench.debugger.flow import Flow, operands
from workbench.graph.edit import other_input, sole_user, source

CORNER = 64
"""Weights are recognised by their first so many rows and columns."""


class Slots(NamedTuple):
    """Where among an operator's inputs its weights and its bias are."""

    weight: int = 1
    bias: int | None = None
    gives_result: bool = True
    """False if it also does what follows the product, such as attention, an activation function or rounding."""


OPERATORS = {
    "MatMul": Slots(),
    "FusedMatMul": Slots(),
    "MatMulInteger": Slots(),
    "MatMulBnb4": Slots(),
    "ConvInteger": Slots(),
    "Gemm": Slots(bias=2),
    "Conv": Slots(bias=2),
    "DynamicQuantizeMatMul": Slots(bias=4),
    "MatMulNBits": Slots(bias=5),
    "MatMulIntegerToFloat": Slots(bias=6),
    "FusedGemm": Slots(gives_result=False),
    "FusedConv": Slots(gives_result=False),
    "Attention": Slots(gives_result=False),
    "QAttention": Slots(gives_result=False),
    "QGemm": Slots(weight=3, gives_result=False),
    "QLinearMatMul": Slots(weight=3, gives_result=False),
    "QLinearConv": Slots(weight=3, gives_result=False),
}
PACKED = ("MatMulNBits", "MatMulBnb4")
KEEP_THE_VALUES = (
    "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Cast", "Identity", "Reshape", "Flatten",
)  # fmt: skip
"""These give what they were given, rounded at most."""


@dataclass(eq=False)
class Product:
    node: ir.Node
    depth: int
    """The most products on any path to it."""
    shape: tuple[int, int]
    """Of its weights: inputs by outputs."""
    corner: np.ndarray
    before_bias: ir.Value | None
    after_bias: ir.Value | None
    """Its result as floats, where the graph has that as a tensor."""


def is_product(node: ir.Node, flow: Flow) -> bool:
    slots = OPERATORS.get(node.op_type)
    return slots is not None and node.inputs[slots.weight] in flow.stored and node.inputs[0] in flow.varying


def find_products(flow: Flow) -> list[Product]:
    products = []
    depths: dict[ir.Value, int] = {}
    for node in flow.graph:
        depth = max((depths.get(value, 0) for value in operands(node) if value in flow.varying), default=0)
        if is_product(node, flow):
            shape, corner = _weights_of(node, flow)
            products.append(Product(node, depth, shape, corner, *_results_of(node, flow)))
            depth += 1
        depths |= dict.fromkeys(node.outputs, depth)
    return products


def _weights_of(node: ir.Node, flow: Flow) -> tuple[tuple[int, int], np.ndarray]:
    """Return the shape of a product's weights as inputs by outputs, and their corner. Its scale may be any."""
    if node.op_type in PACKED:  # a product with rows of the identity matrix unpacks them
        shape = node.attributes.get_int("K"), node.attributes.get_int("N")
        x = node.inputs[0]
        rows = np.eye(min(CORNER, shape[0]) + 1, shape[0], k=-1, dtype=flow.weight(node.inputs[2]).dtype)
        (y,) = flow.part(node.outputs, known=[x], optimized=False)({x: rows})
        return shape, (y[1:] - y[0])[:, :CORNER].astype(np.float32)  # the first row is zeros, and gives the bias
    weight = flow.weight(node.inputs[OPERATORS[node.op_type].weight])
    if "Conv" in node.op_type or node.attributes.get_int("transB", 0):
        weight = weight.reshape(len(weight), -1).T
    weight = weight.reshape(-1, weight.shape[-1])
    return (weight.shape[0], weight.shape[1]), weight[:CORNER, :CORNER].astype(np.float32)


def _results_of(node: ir.Node, flow: Flow) -> tuple[ir.Value | None, ir.Value | None]:
    slots = OPERATORS[node.op_type]
    result = node.outputs[0] if slots.gives_result else None
    if node.op_type.endswith("Integer"):  # its sums are then cast and scaled
        cast = sole_user(node.outputs[0], "Cast", "DequantizeLinear")
        scaled = sole_user(cast.outputs[0], "Mul") if cast and cast.op_type == "Cast" else cast
        result = scaled.outputs[0] if scaled else None
    if result is None:
        return None, None
    has_own_bias = slots.bias is not None and any(x is not None for x in node.inputs[slots.bias : slots.bias + 1])
    with_bias = _with_bias(result, flow)
    return (None, with_bias or result) if has_own_bias else (result, with_bias)


def _with_bias(value: ir.Value, flow: Flow) -> ir.Value | None:
    """Return the value after a bias or a batch norm that follows it, with nothing but rounding between them."""
    rounding = sole_user(value, "QuantizeLinear", "DequantizeLinear", "Cast")
    if rounding:
        return _with_bias(rounding.outputs[0], flow)
    shift = sole_user(value, "Add", "Sum", "BatchNormalization")
    if shift and (shift.op_type == "BatchNormalization" or other_input(shift, value) in flow.stored):
        return shift.outputs[0]
    return None


def earlier_forms(value: ir.Value) -> list[ir.Value]:
    """Return the value and all that it is but a rounded or reshaped form of, the earliest first."""
    node = value.producer()
    if node is None or node.op_type not in KEEP_THE_VALUES:
        return [value]
    return [*earlier_forms(node.inputs[0]), value]


def input_forms(product: Product, flow: Flow) -> list[ir.Value]:
    """Return the values that may be a product's input as the model's author meant it, the likeliest first.

    The last may lie ahead of a product with a vector, which is either smoothing factors or a normalization's gain.
    """
    forms = earlier_forms(product.node.inputs[0])
    by_token = source(forms[0], "Div")
    if by_token and source(by_token.inputs[1], "ReduceMax"):  # this is how each token gets a scale of its own
        forms = earlier_forms(by_token.inputs[0])
    smoothing = source(forms[0], "Mul")
    if smoothing and smoothing.inputs[1] in flow.stored and flow.weight(smoothing.inputs[1]).size > 1:
        forms.append(smoothing.inputs[0])
    return [value for value in forms if value.producer() is not None]
