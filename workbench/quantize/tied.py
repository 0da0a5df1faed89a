"""A language model's head is its word table, transposed. The file holds the head, and the words are read from it.

The runtime turns it back once, as it loads the file.
"""

import numpy as np
import onnx_ir as ir

from workbench.graph.edit import Builder, layer_of, read, replace, weight_products
from workbench.graph.subgraphs import main_graph
from workbench.quantize import INT8_ZERO_POINT
from workbench.quantize.embeddings import look_up, lookups, unpack


def ties(graph: ir.Graph) -> dict[ir.Node, ir.Node]:
    """Return the head's product for each lookup in a table that is tied to a head."""
    # Of several products with one weight, the first gives its name to the quantized weight.
    heads: dict[tuple[int, int], ir.Node] = {}
    for product in weight_products(graph):
        width, words = product.inputs[1].const_value.shape
        heads.setdefault((words, width), product)
    tied = {}
    for node in lookups(graph):
        head = heads.get(tuple(node.inputs[0].const_value.shape))
        if head and np.array_equal(read(node.inputs[0]), read(head.inputs[1]).T):
            tied[node] = head
    return tied


def read_from_head(tied: dict[ir.Node, ir.Node]) -> list[ir.Node]:
    """Make tied lookups read their quantized head, and return those changed."""
    tables: dict[ir.Value, ir.Value] = {}  # each head's weight, transposed once
    for node, head in tied.items():
        add = Builder(node)
        table, ids = node.inputs
        if _stored(head, "weight.groups4") or _stored(head, "weight.groups8"):
            rows = _from_groups(add, head, ids, width=table.const_value.shape[1])
        else:
            integers = _stored(head, "weight.int8")
            weight = integers or _stored(head, "weight.fp16") or head.inputs[1]
            if weight not in tables:
                tables[weight] = add("Transpose", weight, perm=[1, 0])  # (words, width)
            rows = look_up(add, tables[weight], ids)
            if integers:
                rows = _from_int8(add, head, ids, rows)
        replace(node.outputs[0], rows)
    return list(tied)


def _stored(head: ir.Node, name: str) -> ir.Value:
    """Return what quantization stored for the head under this name, or None."""
    return main_graph(head.graph).initializers.get(f"{layer_of(head)}.{name}")


def _from_int8(add: Builder, head: ir.Node, ids: ir.Value, rows: ir.Value) -> ir.Value:
    """Turn the words' rows of an INT8 head's integers back into the weights that they stand for."""
    zero_point = read(_stored(head, "weight.zero_point"))
    if zero_point != 0:
        rows = add("Sub", rows, np.float32(zero_point))
    scale = _stored(head, "weight.scale")
    if read(scale).ndim > 0:  # each word has its own
        scale = add("Gather", add("Reshape", scale, [-1, 1]), ids)
    rows = add("Mul", rows, scale)
    factors = _stored(head, "smoothing")
    if factors:  # the head's weight was divided by them
        rows = add("Mul", rows, factors)
    return rows


def _from_groups(add: Builder, head: ir.Node, ids: ir.Value, width: int) -> ir.Value:
    """Return the words' rows of a head that is stored for MatMulNBits, which holds each word's weights together."""
    four_bit_groups = _stored(head, "weight.groups4")
    groups = four_bit_groups or _stored(head, "weight.groups8")
    stored_bytes = add("Unsqueeze", look_up(add, groups, ids), [-1])  # (..., groups, bytes, 1)
    scales = add("Unsqueeze", look_up(add, _stored(head, "weight.scale"), ids), [-2, -1])  # (..., groups, 1, 1)
    # At 4 bits, each byte holds two neighbours, with the first in its low half.
    integers = unpack(add, stored_bytes) if four_bit_groups else add("Sub", stored_bytes, np.float32(INT8_ZERO_POINT))
    weights = add("Mul", integers, scales)
    shape = add("Concat", add("Shape", ids), [-1], axis=0)
    padded_rows = add("Reshape", weights, shape)
    return add("Slice", padded_rows, [0], [width], [-1])
