"""Finds each softmax(Q K^T * scale + bias) V, and rewrites it without the arithmetic on shapes that tracing leaves.

A block first becomes one stand-in node, which other rewrites can reason about, and then standard operators again.
ONNX Runtime's own MultiHeadAttention is no faster, and its older releases get a padded batch wrong.
"""

from functools import reduce

import numpy as np
import onnx_ir as ir

from workbench.graph.edit import Builder, is_constant, read, replace, sole_user, source

HEADS_FIRST, HEADS_FIRST_TRANSPOSED = (0, 2, 1, 3), (0, 2, 3, 1)
BLOCK = "AttentionBlock"


class Unfused(Exception):
    """Raised with the reason why an attention block cannot be fused."""


def fuse_attention(graph: ir.Graph) -> tuple[int, list[str]]:
    """Fuse the attention blocks. Return how many were fused, and the reason for each that was not."""
    fused, reasons = 0, []
    biases: dict[tuple[ir.Value, ...], ir.Value] = {}
    for softmax in [node for node in graph if node.op_type == "Softmax"]:
        probabilities = softmax.outputs[0]
        while step := sole_user(probabilities, "Cast", "Reshape"):
            probabilities = step.outputs[0]
        if softmax.attributes.get_int("axis", -1) in (-1, 3) and (value_product := sole_user(probabilities, "MatMul")):
            try:
                _fuse(softmax, value_product, biases)
                fused += 1
            except Unfused as reason:
                reasons.append(str(reason))
    return fused, reasons


def _fuse(softmax: ir.Node, value_product: ir.Node, biases: dict[tuple[ir.Value, ...], ir.Value]) -> None:
    product, scale, addends = _match_scores(softmax.inputs[0])
    query, heads = _match_projection(product.inputs[0], HEADS_FIRST)
    key, key_heads = _match_projection(product.inputs[1], HEADS_FIRST_TRANSPOSED)
    value, value_heads = _match_projection(value_product.inputs[1], HEADS_FIRST)
    back = sole_user(value_product.outputs[0], "Transpose")
    merge = back and sole_user(back.outputs[0], "Reshape")
    if not merge or _perm(back) != HEADS_FIRST or not heads == key_heads == value_heads:
        raise Unfused("its heads are not split and merged in the usual way")

    add = Builder(softmax)
    if addends and addends not in biases:
        biases[addends] = add("Expand", reduce(lambda a, b: add("Add", a, b), addends), [1, 1, 1, 1])  # to four axes
    replace(merge.outputs[0], add(BLOCK, query, key, value, biases.get(addends), heads=heads, scale=scale))


def spell_out_attention(graph: ir.Graph) -> None:
    """Replace each stand-in by the few standard operators that it needs, with every shape a constant."""
    for node in [node for node in graph if node.op_type == BLOCK]:
        add, projections, bias = Builder(node), node.inputs[:3], (*node.inputs, None)[3]  # a picture has no mask
        split, orders = (
            add.constant([0, 0, node.attributes.get_int("heads"), -1]),
            (HEADS_FIRST, HEADS_FIRST_TRANSPOSED, HEADS_FIRST),
        )
        query, key, value = (
            add("Transpose", add("Reshape", x, split), perm=list(order))
            for x, order in zip(projections, orders, strict=True)
        )
        scores = add("Mul", add("MatMul", query, key), np.float32(node.attributes.get_float("scale")))
        mixed = add("MatMul", add("Softmax", scores if bias is None else add("Add", scores, bias), axis=3), value)
        replace(node.outputs[0], add("Reshape", add("Transpose", mixed, perm=list(HEADS_FIRST)), [0, 0, -1]))


def _match_scores(value: ir.Value) -> tuple[ir.Node, float, tuple[ir.Value, ...]]:
    """Walk back from the softmax, and return the Q K^T product, its scale and the values that are added to it."""
    addends, scale = [], 1.0
    while node := source(value, "Add"):
        value = node.inputs[0]
        addends.append(node.inputs[1])
    while (node := source(value, "Mul", "Div")) and is_constant(node.inputs[1], 0):
        value = node.inputs[0]
        scale *= float(read(node.inputs[1])) ** (1 if node.op_type == "Mul" else -1)
    if product := source(value, "MatMul"):
        return product, scale, tuple(addends)
    raise Unfused("its scores are more than a scaled product plus a mask, as with relative positions or sparse blocks")


def _perm(node: ir.Node) -> tuple[int, ...]:
    return tuple(node.attributes.get_ints("perm", ()))


def _match_projection(value: ir.Value, axes: tuple[int, ...]) -> tuple[ir.Value, int]:
    """Return the batch-by-length-by-width tensor that was split into heads, and the number of heads."""
    transpose = source(value, "Transpose")
    reshape = transpose and source(transpose.inputs[0], "Reshape")
    shape = reshape and source(reshape.inputs[1], "Concat")
    if not (reshape and shape) or _perm(transpose) != axes or len(shape.inputs) != 4:
        raise Unfused("its queries, keys or values are changed after projection, as with rotary positions")
    heads, size = (int(read(part)[0]) if is_constant(part) else -1 for part in shape.inputs[2:])
    if heads < 0 and size > 0:
        heads = _width(reshape.inputs[0]) // size
    if heads <= 0:
        raise Unfused("its number of heads is not fixed in the graph")
    return reshape.inputs[0], heads


def _width(value: ir.Value) -> int:
    if (split := source(value, "Split")) and is_constant(split.inputs[-1], 1):
        return int(read(split.inputs[-1])[value.index()])
    for operand in node.inputs if (node := source(value, "Add")) else [value]:
        if (product := source(operand, "MatMul")) and is_constant(product.inputs[1], 2):
            return product.inputs[1].const_value.shape[1]
    return 0
