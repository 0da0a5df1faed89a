"""Rewrites the linear layers of an ONNX graph as INT8 ones. The arithmetic is in `int8.py`.

Only the inputs of weight products are quantized. The residual stream, normalisations, softmax and attention
products stay in float: they hold the outliers that a transformer needs, and they take little of the time.

A product is a node `MatMul(x, weight)`. `add("Mul", a, b)` puts a new node into the graph, and returns its result.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from workbench.core import Recipe
from workbench.core.progress import in_lanes
from workbench.graph.edit import CONTRIB, Builder, bias_of, layer_of, read, replace
from workbench.quantize import INT8_ZERO_POINT, Grid, Quantized, int8, unsigned
from workbench.quantize.calibrate import Ranges

STEP = np.float32(1 / 127)
"""The step of the grid from -1 to 1. The kernels take unsigned activations, so that grid is stored as 1 to 255."""


class Operand(NamedTuple):
    """One side of an integer product, as values in the graph. It stands for `(integers - zero_point) * scale`."""

    integers: ir.Value
    scale: ir.Value
    zero_point: ir.Value


class RoundedGroup(NamedTuple):
    """The numbers for a group of products that share their smoothing factors."""

    seen: Ranges | None
    factors: np.ndarray | None
    weights: dict[ir.Value, Quantized]


def quantize(products: list[ir.Node], recipe: Recipe, ranges: dict[str, Ranges]) -> None:
    """Replace each float product by an integer one. The arithmetic runs on several threads, and the rewriting after."""
    groups = sharing_inputs(products)
    results = list(in_lanes(lambda group: _round_group(group, recipe, ranges), groups))
    for group, rounded in zip(groups, results, strict=True):
        _rewrite_group(group, rounded, recipe)


def sharing_inputs(products: list[ir.Node]) -> list[list[ir.Node]]:
    """Group the products that must be smoothed alike: query, key and value, and every call of a shared layer."""
    group_of: dict[ir.Value, list[ir.Node]] = {}
    groups: list[list[ir.Node]] = []
    for product in products:
        x, weight = product.inputs
        group = group_of.get(weight) or group_of.get(x)
        if group is None:
            group = []
            groups.append(group)
        group.append(product)
        group_of[x] = group
        group_of[weight] = group
    return groups


def read_weights(group: list[ir.Node]) -> dict[ir.Value, np.ndarray]:
    """Read each of a group's weights once, however many products use it."""
    distinct = dict.fromkeys(product.inputs[1] for product in group)
    return {weight: read(weight) for weight in distinct}


def _round_group(group: list[ir.Node], recipe: Recipe, ranges: dict[str, Ranges]) -> RoundedGroup:
    seen = ranges.get(layer_of(group[0]))
    floats = read_weights(group)
    factors = int8.smoothing_factors(list(floats.values()), seen, recipe)
    weights = {weight: int8.quantize_weight(array, factors, recipe) for weight, array in floats.items()}
    return RoundedGroup(seen, factors, weights)


def _rewrite_group(group: list[ir.Node], rounded: RoundedGroup, recipe: Recipe) -> None:
    """Rewrite a group's products. An input or a weight that several of them share is rounded or stored once."""
    is_static = recipe.quantize == "int8-static"
    factors = None
    if rounded.factors is not None:
        factors = Builder(group[0]).constant(rounded.factors, f"{layer_of(group[0])}.smoothing")

    activations: dict[ir.Value, Operand] = {}
    weights: dict[ir.Value, Operand] = {}
    for product in group:
        add = Builder(product)
        x, weight = product.inputs

        if x not in activations:
            smoothed = x if factors is None else add("Mul", x, factors)
            if is_static:
                assert rounded.seen
                grid = int8.static_grid(rounded.seen, rounded.factors, recipe)
                activations[x] = _round_to_grid(add, smoothed, grid)
            else:
                activations[x] = _round_each_token(add, smoothed)

        if weight not in weights:
            weights[weight] = _store_weight(product, rounded.weights[weight], recipe)

        if is_static:
            _static_product(product, activations[x], weights[weight])
        else:
            _dynamic_product(product, activations[x], weights[weight])


def _round_to_grid(add: Builder, x: ir.Value, grid: Grid) -> Operand:
    """Round activations to a grid that calibration has fixed."""
    scale = add.constant(grid.scale)
    zero_point = add.constant(grid.zero_point)
    integers = add("QuantizeLinear", x, scale, zero_point)
    return Operand(integers, scale, zero_point)


def _round_each_token(add: Builder, x: ir.Value) -> Operand:
    """Round activations of shape (..., inputs) with a scale for each token.

    One scale for the whole tensor would let a text's neighbours in the batch, and its padding, change its answer.
    A token of zeros is divided by zero here. Whatever integers that gives are multiplied by zero afterwards.
    """
    largest = add.reduce("ReduceMax", add("Abs", x), axis=-1, keepdims=1)  # (..., 1)
    from_minus_one_to_one = add("Div", x, largest)
    zero_point = add.constant(INT8_ZERO_POINT)
    integers = add("QuantizeLinear", from_minus_one_to_one, STEP, zero_point)
    scale = add("Mul", largest, STEP)  # (..., 1)
    return Operand(integers, scale, zero_point)


def _store_weight(product: ir.Node, weight: Quantized, recipe: Recipe) -> Operand:
    """Put a weight's integers, scales and zero point into the graph."""
    integers = weight.integers
    zero_point: np.integer = np.int8(0)
    # Unsigned weights cannot overflow either, which is the way out for integers that came with a full range.
    if recipe.reduce_range and int8.exceeds_reduced_range(integers):
        integers = unsigned(integers)
        zero_point = INT8_ZERO_POINT
    add = Builder(product)
    layer = layer_of(product)
    return Operand(
        integers=add.constant(integers, f"{layer}.weight.int8"),
        scale=add.constant(weight.scale.squeeze(), f"{layer}.weight.scale"),
        zero_point=add.constant(zero_point, f"{layer}.weight.zero_point"),
    )


def _static_product(product: ir.Node, x: Operand, weight: Operand) -> None:
    """Replace the product, and the Add of its bias, by ONNX Runtime's one operator for both."""
    operands = [x.integers, weight.integers, x.scale, weight.scale, x.zero_point, weight.zero_point]
    last_node = product
    bias = bias_of(product)
    if bias is not None:
        operands.append(bias.vector)
        last_node = bias.node
    y = Builder(product)("MatMulIntegerToFloat", *operands, domain=CONTRIB)
    replace(last_node.outputs[0], y)


def _dynamic_product(product: ir.Node, x: Operand, weight: Operand) -> None:
    """Multiply the integers, and scale each sum by its token's scale and its output's.

    These are standard operators, which ONNX Runtime joins into one kernel as it loads the file.
    """
    add = Builder(product)
    _keep_bias_apart(product)
    integer_sums = add("MatMulInteger", x.integers, weight.integers, x.zero_point, weight.zero_point)  # (..., outputs)
    sums = add("Cast", integer_sums, to=ir.DataType.FLOAT)
    scale = add("Mul", x.scale, weight.scale)  # (..., 1) * (outputs,)
    replace(product.outputs[0], add("Mul", sums, scale))


def _keep_bias_apart(product: ir.Node) -> None:
    """Write each Add that reads the product as a Sum, which computes the same.

    ONNX Runtime would take an Add into the integer kernel, and then wrongly apply the token's scale to the bias too.
    """
    for reader in product.outputs[0].consumers():
        if reader.op_type == "Add":
            reader.op_type = "Sum"
