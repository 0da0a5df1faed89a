"""Looks at how a layer rounds its activations: what it would give without that, and which node loses most by it."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from workbench.debugger.distance import Ruler
from workbench.debugger.flow import Flow, Part, Tensors
from workbench.graph.edit import Builder, is_constant, read, replace

ROUNDS = ("QuantizeLinear", "DynamicQuantizeLinear")
FLOAT = ir.DataType.FLOAT
TOO_WIDE = 5
TOO_NARROW = 1.5
"""A range that was calibrated on other examples fits these only roughly. Past these factors it is wrong."""
NEGLIGIBLE = 0.02
MASKED = -9000
"""Attention hides a position by adding -10,000 or less to its score. Such numbers are not counted as activations."""


class Rounded(NamedTuple):
    """What one node does to the activations, in the shape (positions, channels)."""

    node: ir.Node
    before: np.ndarray
    after: np.ndarray
    low: float
    high: float
    step: float
    clipped: float
    error: float

    @property
    def has_wrong_range(self) -> bool:
        least = float(self.before.min(initial=0))
        most = float(self.before.max(initial=0))
        width = self.high - self.low
        is_too_wide = width > TOO_WIDE * (most - least)
        is_too_narrow = max(most, self.high) - min(least, self.low) > TOO_NARROW * width
        return self.error > NEGLIGIBLE and (is_too_wide or is_too_narrow)


def roundings(nodes: list[ir.Node], flow: Flow, tensors: Tensors, ruler: Ruler) -> list[Rounded]:
    """Return what each of these nodes that rounds activations does to them."""
    rounding = {node: _involved(node) for node in nodes if node.op_type in ROUNDS and node.inputs[0] not in flow.stored}
    arrays = _arrays(flow, [value for values in rounding.values() for value in values], tensors)
    found = []
    for node, values in rounding.items():
        before, integers, scale, *zero_point = (arrays[value] for value in values)
        if scale.size == 1 and integers.dtype.kind in "iu":  # otherwise there is no one range to show
            zero = zero_point[0].item() if zero_point else 0
            found.append(_measured(node, ruler.vectors(before), ruler.vectors(integers), scale.item(), zero))
    return found


def _measured(node: ir.Node, before: np.ndarray, integers: np.ndarray, step: float, zero: int) -> Rounded:
    limits = np.iinfo(integers.dtype)
    low = (limits.min - zero) * step
    high = (limits.max - zero) * step
    with np.errstate(all="ignore"):
        if low == 0:  # the clipping stands in for a ReLU, or else there is nothing below zero to clip
            before = before.clip(min=0)
        is_masked = before < MASKED
        after = np.where(is_masked, 0, (integers.astype(np.float32) - zero) * np.float32(step))
        before = np.where(is_masked, 0, before)
        clipped = float(np.mean((before < low - step / 2) | (before > high + step / 2)))
    return Rounded(node, before, after, low, high, step, clipped, Ruler(None).error(after, before))


def _involved(node: ir.Node) -> list[ir.Value]:
    """Return what a node rounds, its integers, and the scale and any zero point that they are read with."""
    reader = next((x for x in node.outputs[0].consumers() if x.op_type == "DequantizeLinear"), node)
    grid = reader.inputs[1:] if node.op_type == "QuantizeLinear" else node.outputs[1:]
    return [node.inputs[0], node.outputs[0], *(value for value in grid if value is not None)]


def _arrays(flow: Flow, values: list[ir.Value], tensors: Tensors) -> Tensors:
    known = {value: read(value) for value in values if is_constant(value)} | dict(tensors)
    missing = [value for value in dict.fromkeys(values) if value not in known]
    if missing:
        known |= zip(missing, flow.part(missing, tensors, optimized=False)(tensors), strict=True)
    return known


def without_rounding(part: Part, tensors: Tensors, has_relu: bool, only: Collection[ir.Node] = ()) -> np.ndarray | None:
    """Return what the part gives if it rounds no activations, or None if one of its operators needs integers.

    With `only`, the other nodes still round. A quantizer drops a ReLU where a range starts at zero, since clipping
    then does its work. `has_relu` puts it back.
    """
    model = ir.from_proto(part.model(tensors))
    rounding = only or [x for x in part.nodes if x.op_type in ROUNDS and x.inputs[0] not in part.flow.stored]
    integers = {node.outputs[0].name for node in rounding}
    for node in [node for node in model.graph if node.inputs]:
        if node.op_type == "DynamicQuantizeMatMul":
            replace(node.outputs[0], _dynamic_quantize_matmul(node))
        elif node.op_type in IN_FLOAT and node.inputs[0].name in integers:
            replace(node.outputs[0], IN_FLOAT[node.op_type](node))
        elif node.op_type == "DequantizeLinear" and node.inputs[0].name in integers:
            quantize = node.inputs[0].producer()
            op_type = "Relu" if has_relu and _starts_at_zero(quantize) else "Identity"
            replace(node.outputs[0], Builder(node)(op_type, quantize.inputs[0]))
    common.RemoveUnusedNodesPass()(model)
    is_still_rounded = any(x.name in integers for node in model.graph for x in node.inputs if x is not None)
    if is_still_rounded or any(node.op_type.startswith("QLinear") for node in model.graph):
        return None
    common.NameFixPass()(model)
    return part.flow.open(ir.to_proto(model), optimized=False).run(None, part.feed(tensors))[0]


def _starts_at_zero(quantize: ir.Node) -> bool:
    zero_point = _input(quantize, 2)
    if zero_point is None:
        return True
    is_readable = is_constant(zero_point) and zero_point.dtype.is_integer()
    return is_readable and bool((read(zero_point) == zero_point.dtype.min).all())


def _float_product(node: ir.Node, x: ir.Value, weight: ir.Value, zero_point: ir.Value | None) -> ir.Value:
    add = Builder(node)
    integers = add("Cast", weight, to=FLOAT)
    if zero_point is not None:
        integers = add("Sub", integers, add("Cast", zero_point, to=FLOAT))
    return add("MatMul", x, integers)


def _in_steps(node: ir.Node) -> ir.Value:
    """Return a product's activations in units of their scale, as they were before they were rounded."""
    quantize = node.inputs[0].producer()
    scale = quantize.inputs[1] if quantize.op_type == "QuantizeLinear" else quantize.outputs[1]
    return Builder(node)("Div", quantize.inputs[0], scale)


def _input(node: ir.Node, slot: int) -> ir.Value | None:
    return node.inputs[slot] if slot < len(node.inputs) else None


def _plus(node: ir.Node, y: ir.Value, bias: ir.Value | None) -> ir.Value:
    return y if bias is None else Builder(node)("Add", y, bias)


def _matmul_integer(node: ir.Node) -> ir.Value:
    return _float_product(node, _in_steps(node), node.inputs[1], _input(node, 3))


def _matmul_integer_to_float(node: ir.Node) -> ir.Value:
    add = Builder(node)
    sums = _float_product(node, _in_steps(node), node.inputs[1], _input(node, 5))
    return _plus(node, add("Mul", add("Mul", sums, node.inputs[2]), node.inputs[3]), _input(node, 6))


def _dynamic_quantize_matmul(node: ir.Node) -> ir.Value:
    sums = _float_product(node, node.inputs[0], node.inputs[1], _input(node, 3))
    return _plus(node, Builder(node)("Mul", sums, node.inputs[2]), _input(node, 4))


IN_FLOAT = {"MatMulInteger": _matmul_integer, "MatMulIntegerToFloat": _matmul_integer_to_float}
