"""INT8 linear layers: integer weights, and activations rounded on the way in.

Only the inputs of weight products are quantized. The residual stream, normalisations, softmax and attention
products stay in float: they hold the outliers that a transformer needs, and they take little of the time.
"""

import numpy as np
import onnx_ir as ir

from workbench.core import Recipe
from workbench.core.progress import in_lanes
from workbench.graph.edit import CONTRIB, Builder, bias_of, layer_of, read, replace
from workbench.quantize import asymmetric_grid, recover_int8, symmetric
from workbench.quantize.calibrate import Ranges
from workbench.quantize.smooth import choose_factors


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
        seen, weights = ranges.get(layer_of(group[0])), {}
        gain = 1 if (factors := factors_for(group, recipe, seen)) is None else factors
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
    static, (factors, weights) = recipe.quantize == "int8-static", result
    inputs: dict[ir.Value, list[ir.Value]] = {}
    stored: dict[ir.Value, list[ir.Value]] = {}
    smoothing = None if factors is None else Builder(group[0]).constant(factors, f"{layer_of(group[0])}.smoothing")
    gain = np.ones(group[0].inputs[1].const_value.shape[0], np.float32) if factors is None else factors
    for product in group:
        add, (x, weight), layer = Builder(product), product.inputs, layer_of(product)
        if x not in inputs:
            smooth = x if smoothing is None else add("Mul", x, smoothing)
            if static:
                assert seen
                grid = [add.constant(part) for part in asymmetric_grid(*seen.bounds(gain, recipe.calibration_method))]
                inputs[x] = [add("QuantizeLinear", smooth, *grid), *grid]
            else:
                inputs[x] = add.many("DynamicQuantizeLinear", [smooth], 3)
        if weight not in stored:
            integers, scale, shift = weights[weight]
            # Unsigned weights cannot overflow either, which is the way out for integers that came with a full range.
            unsigned = recipe.reduce_range and (integers.min() < -64 or integers.max() > 64)
            stored[weight] = [
                add.constant(integers.view(np.uint8) ^ 128 if unsigned else integers, f"{layer}.weight.int8"),
                add.constant(scale.squeeze(), f"{layer}.weight.scale"),
                add.constant(np.uint8(128) if unsigned else np.int8(0), f"{layer}.weight.zero_point"),
            ]
            if shift is not None:
                _correct_bias([call for call in group if call.inputs[1] is weight], shift)
        (x8, x_scale, x_zero), (w8, w_scale, w_zero) = inputs[x], stored[weight]
        found = bias_of(product)
        if static:
            operands = (x8, w8, x_scale, w_scale, x_zero, w_zero, *(found[1:] if found else ()))
            replace((found[0] if found else product).outputs[0], add("MatMulIntegerToFloat", *operands, domain=CONTRIB))
        else:
            # Standard operators, which the runtime fuses into one when it loads the file.
            sums = add("Cast", add("MatMulInteger", x8, w8, x_zero, w_zero), to=ir.DataType.FLOAT)
            replace(product.outputs[0], add("Mul", sums, add("Mul", x_scale, w_scale)))


def _correct_bias(calls: list[ir.Node], shift: np.ndarray) -> None:
    """Add `shift` to the biases, to undo the mean error of rounded weights, which always-large channels magnify."""
    corrected: dict[ir.Value, ir.Value] = {}
    for add, bias in filter(None, map(bias_of, calls)):
        if bias not in corrected:
            corrected[bias] = Builder(add).constant(read(bias) + shift, f"{layer_of(add)}.bias.corrected")
        add.replace_input_with(list(add.inputs).index(bias), corrected[bias])
