"""INT8 linear layers: integer weights, and activations rounded on the way in.

Only the inputs of weight products are quantized. The residual stream, normalisations, softmax and attention
products stay in float: they hold the outliers that a transformer needs, and they take little of the time.
"""

import numpy as np
import onnx_ir as ir

from workbench.core import Recipe
from workbench.core.progress import in_lanes
from workbench.graph.edit import (
    CONTRIB,
    Builder,
    bias_of,
    is_constant,
    layer_of,
    other_input,
    read,
    replace,
    sole_user,
    source,
)
from workbench.quantize import asymmetric_grid, recover_int8, symmetric
from workbench.quantize.calibrate import Ranges
from workbench.quantize.smooth import choose_factors

STEP = np.float32(1 / 127)
MIDDLE = np.uint8(128)
"""The integer kernels take unsigned activations, so the values from -1 to 1 are stored as 1 to 255."""
LOWEST_GELU = np.float32(0.171)
"""The size of GELU's most negative result."""


def weight_grid(recipe: Recipe) -> tuple[int, int | None]:
    """Return the largest integer that a weight may take, and the axis that shares a scale.

    Without VNNI, x86 adds pairs of uint8 * int8 products in 16 bits. 2 * 255 * 64 fits there; 2 * 255 * 127 does not.
    """
    return 64 if recipe.reduce_range else 127, 0 if recipe.per_channel else None


def rounded(weight: np.ndarray, recipe: Recipe) -> tuple[np.ndarray, np.ndarray]:
    """Return a weight's integers and scales. One that came quantized keeps its own, and is not rounded again."""
    kept = recover_int8(weight) if "unpack-quantized" in recipe.repairs else None
    return kept or symmetric(weight, *weight_grid(recipe))


def sharing_inputs(products: list[ir.Node]) -> list[list[ir.Node]]:
    """Group the products that must be smoothed alike: query, key and value, and every call of a shared layer."""
    group_of: dict[ir.Value, list[ir.Node]] = {}
    groups: list[list[ir.Node]] = []
    for product in products:
        x, weight = product.inputs
        group = group_of.get(weight) or group_of.get(x) or []
        if not group:
            groups.append(group)
        group.append(product)
        group_of[x] = group_of[weight] = group
    return groups


def factors_for(group: list[ir.Node], recipe: Recipe, seen: Ranges | None) -> np.ndarray | None:
    if not (recipe.smooth and seen):
        return None
    weights = [read(weight) for weight in dict.fromkeys(product.inputs[1] for product in group)]
    return choose_factors(np.hstack(weights), seen, *weight_grid(recipe))


Rounded = tuple[np.ndarray | None, dict[ir.Value, tuple[np.ndarray, np.ndarray, np.ndarray | None]]]
"""A group's smoothing factors, and for each of its weights the integers, the scales and the shift of the bias."""


def quantize(products: list[ir.Node], recipe: Recipe, ranges: dict[str, Ranges]) -> None:
    def round_group(group: list[ir.Node]) -> Rounded:
        seen = ranges.get(layer_of(group[0]))
        weights = {}
        factors = factors_for(group, recipe, seen)
        gain = 1 if factors is None else factors
        for weight in dict.fromkeys(product.inputs[1] for product in group):
            scaled = read(weight) if factors is None else read(weight) / factors[:, None]
            integers, scale = rounded(scaled, recipe)
            shift = (seen.mean * gain) @ (scaled - integers * scale) if seen and recipe.smooth else None
            weights[weight] = integers, scale, shift
        return factors, weights

    groups = sharing_inputs(products)
    for group, result in zip(groups, list(in_lanes(round_group, groups)), strict=True):
        _rewrite_group(group, result, recipe, ranges.get(layer_of(group[0])))


def _rewrite_group(group: list[ir.Node], result: Rounded, recipe: Recipe, seen: Ranges | None) -> None:
    """Replace each float product by an integer one. An input or a weight that several share is rounded once."""
    factors, weights = result
    smoothing = None if factors is None else Builder(group[0]).constant(factors, f"{layer_of(group[0])}.smoothing")
    inputs: dict[ir.Value, list[ir.Value]] = {}
    stored: dict[ir.Value, list[ir.Value]] = {}
    for product in group:
        add = Builder(product)
        x, weight = product.inputs
        if x not in inputs:
            smoothed = x if smoothing is None else add("Mul", x, smoothing)
            if recipe.quantize == "int8-static":
                assert seen
                bounds = seen.bounds(1.0 if factors is None else factors, recipe.calibration_method)
                inputs[x] = _round_in_range(add, smoothed, *bounds)
            else:
                inputs[x] = _round_each_token(add, smoothed)
        if weight not in stored:
            integers, scale, shift = weights[weight]
            stored[weight] = _store_weight(product, integers, scale, recipe)
            if shift is not None:
                _correct_bias([call for call in group if call.inputs[1] is weight], shift)
        multiply = _static_product if recipe.quantize == "int8-static" else _dynamic_product
        multiply(product, inputs[x], stored[weight])


def _store_weight(product: ir.Node, integers: np.ndarray, scale: np.ndarray, recipe: Recipe) -> list[ir.Value]:
    """Put a weight's integers, scales and zero point into the graph."""
    zero_point: np.integer = np.int8(0)
    # Unsigned weights cannot overflow either, which is the way out for integers that came with a full range.
    if recipe.reduce_range and (integers.min() < -64 or integers.max() > 64):
        integers = integers.view(np.uint8) ^ MIDDLE
        zero_point = MIDDLE
    parts = {"int8": integers, "scale": scale.squeeze(), "zero_point": zero_point}
    return [Builder(product).constant(array, f"{layer_of(product)}.weight.{name}") for name, array in parts.items()]


def _round_in_range(add: Builder, x: ir.Value, low: float, high: float) -> list[ir.Value]:
    """Round activations to a grid that calibration has fixed. Return the integers, the scale and the zero point."""
    grid = [add.constant(part) for part in asymmetric_grid(low, high)]
    return [add("QuantizeLinear", x, *grid), *grid]


def _round_each_token(add: Builder, x: ir.Value) -> list[ir.Value]:
    """Round activations with a scale for each token. Return the integers, and those scales.

    One scale for the whole tensor would let a text's neighbours in the batch, and its padding, change its answer.
    A token of zeros is divided by zero here. Whatever integers that gives are multiplied by zero afterwards.
    """
    if source(x, "Gelu"):  # no result of GELU is further below zero, which saves a pass over the widest tensor
        largest = add("Max", _largest_of_each_token(add, x), LOWEST_GELU)
    else:
        largest = _largest_of_each_token(add, add("Abs", x))
    from_minus_one_to_one = add("Div", x, largest)
    return [add("QuantizeLinear", from_minus_one_to_one, STEP, MIDDLE), add("Mul", largest, STEP)]


def _largest_of_each_token(add: Builder, x: ir.Value) -> ir.Value:
    if add.graph.opset_imports[""] >= 18:  # the axes became an input
        return add("ReduceMax", x, [-1])
    return add("ReduceMax", x, axes=[-1])


def _static_product(product: ir.Node, activations: list[ir.Value], weight: list[ir.Value]) -> None:
    x_integers, x_scale, x_zero = activations
    w_integers, w_scale, w_zero = weight
    end, *bias = bias_of(product) or [product]
    operands = (x_integers, w_integers, x_scale, w_scale, x_zero, w_zero, *bias)
    replace(end.outputs[0], Builder(product)("MatMulIntegerToFloat", *operands, domain=CONTRIB))


def _dynamic_product(product: ir.Node, activations: list[ir.Value], weight: list[ir.Value]) -> None:
    """Multiply the integers, and scale each sum by its token's scale and its output's.

    These are standard operators, which ONNX Runtime joins into one kernel as it loads the file.
    """
    add = Builder(product)
    x_integers, x_scale = activations
    w_integers, w_scale, w_zero = weight
    _keep_bias_apart(product)
    sums = add("Cast", add("MatMulInteger", x_integers, w_integers, MIDDLE, w_zero), to=ir.DataType.FLOAT)
    replace(product.outputs[0], add("Mul", sums, add("Mul", x_scale, w_scale)))


def _keep_bias_apart(product: ir.Node) -> None:
    """Keep the runtime from taking the bias into the integer kernel, which would apply the token's scale to it too.

    It looks for an Add. Subtracting the negated bias computes the same, and is quicker than a Sum. Where the residual
    stream is added as well, that comes first, so that no Sum is needed before the normalisation either.
    """
    result = product.outputs[0]
    found = bias_of(product)
    if not found:
        for user in result.consumers():
            if user.op_type == "Add":
                user.op_type = "Sum"
        return
    end, bias = found
    add = Builder(end)
    negated = add("Neg", bias)  # the runtime works this out once, as it loads the file
    residual = sole_user(end.outputs[0], "Sum")
    if residual and len(residual.inputs) == 2 and not any(map(is_constant, residual.inputs)):
        result = add("Add", result, other_input(residual, end.outputs[0]))
        end = residual
    replace(end.outputs[0], add("Sub", result, negated))


def _correct_bias(calls: list[ir.Node], shift: np.ndarray) -> None:
    """Add `shift` to the biases, to undo the mean error of rounded weights, which always-large channels magnify."""
    corrected: dict[ir.Value, ir.Value] = {}
    for add, bias in filter(None, map(bias_of, calls)):
        if bias not in corrected:
            corrected[bias] = Builder(add).constant(read(bias) + shift, f"{layer_of(add)}.bias.corrected")
        add.replace_input_with(list(add.inputs).index(bias), corrected[bias])
