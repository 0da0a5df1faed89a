"""INT8 convolutions, with the whole residual block around them kept in integers.

A transformer rounds only the inputs of its products. A convolutional network has large activations and cheap products,
so converting back to float after each would cost most of the gain. Here every tensor between the layers is rounded:
the file has a QuantizeLinear and a DequantizeLinear on each, and the runtime joins what lies between two such pairs
into one integer kernel.
"""

import numpy as np
import onnx_ir as ir

from workbench.core import Recipe, track
from workbench.graph.edit import Builder, layer_of, read, source
from workbench.quantize import asymmetric_grid, int8, symmetric
from workbench.quantize.calibrate import RESULT, Ranges, integer_results


def quantize(convs: list[ir.Node], recipe: Recipe, ranges: dict[str, Ranges], results: bool = True) -> None:
    """Quantize these convolutions. With `results`, so is what they give, and the sums and the pooling of that."""

    def rounded(value: ir.Value, before: ir.Node, seen: Ranges | ir.Node) -> ir.Value:
        """Return the value on the grid that suits what was seen, or on the grid of another DequantizeLinear."""
        grid = (
            seen.inputs[1:]
            if isinstance(seen, ir.Node)
            else asymmetric_grid(*seen.bounds(1, recipe.calibration_method))
        )
        integers = Builder(before)("QuantizeLinear", value, *grid)
        return Builder(before)("DequantizeLinear", integers, *integers.producer().inputs[1:])

    found = integer_results(convs) if results and convs else {}
    seen = {value: ranges[RESULT + value.name] for value in found.values()}
    for node, value in found.items():
        uses = list(value.uses())
        # The largest of some integers is one of them, so that pooling keeps its input's grid.
        new = rounded(value, node, node.inputs[0].producer() if node.op_type == "MaxPool" else seen[value])
        for user, slot in uses:
            user.replace_input_with(slot, new)
    for conv in track(convs):
        if not source(conv.inputs[0], "DequantizeLinear"):
            conv.replace_input_with(0, rounded(conv.inputs[0], conv, ranges[layer_of(conv)]))
        _round_weights(conv, recipe, ranges[layer_of(conv)])


def _round_weights(conv: ir.Node, recipe: Recipe, seen: Ranges) -> None:
    """Store the weights as 8-bit integers, and the bias as 32-bit ones on the scale of the integer sums."""
    add = Builder(conv)
    layer = layer_of(conv)
    weight = read(conv.inputs[1])
    columns = weight.reshape(len(weight), -1).T
    step = read(conv.inputs[0].producer().inputs[1])
    bias = sum(map(read, filter(None, conv.inputs[2:])), np.zeros(len(weight), np.float32))
    limit, axis = int8.weight_grid(recipe)
    scale = np.broadcast_to(symmetric(columns, limit, axis)[1].ravel(), len(weight))
    scale = np.maximum(scale, np.abs(bias) / step / 2**30).astype(np.float32)  # a dead channel's bias must still fit
    integers = np.rint(columns / scale).T.reshape(weight.shape).astype(np.int8)
    if recipe.smooth:  # undo the mean error of the rounded weights
        errors = (weight - (integers.T * scale).T).reshape(*weight.shape[:2], -1).sum(-1)
        means = seen.mean.reshape(conv.attributes.get_int("group", 1), -1)
        bias = bias + (errors * means.repeat(len(weight) // len(means), 0)).sum(-1)
    sums = np.rint(bias.astype(float) / (step * scale)).clip(-(2**31), 2**31 - 1).astype(np.int32)
    conv.resize_inputs(3)
    for slot, (name, stored, steps) in enumerate((("weight", integers, scale), ("bias", sums, step * scale)), 1):
        parts = {
            stored.dtype.name: np.ascontiguousarray(stored),
            "scale": steps,
            "zero_point": np.zeros(len(steps), stored.dtype),
        }
        operands = [add.constant(array, f"{layer}.{name}.{part}") for part, array in parts.items()]
        conv.replace_input_with(slot, add("DequantizeLinear", *operands, axis=0))
