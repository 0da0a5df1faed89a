"""A language model's head is its word table, transposed. The file holds the head, and the words are read from it.

The runtime turns it back once, as it loads the file.
"""

import numpy as np
import onnx_ir as ir

from workbench.graph.edit import Builder, layer_of, read, replace, weight_products
from workbench.quantize.embeddings import lookups


def ties(graph: ir.Graph) -> dict[ir.Node, ir.Node]:
    """Return the head's product for each lookup in a table that is tied to a head."""
    # Of several products with one weight, the first gives its name to the quantized weight.
    heads = {tuple(node.inputs[1].const_value.shape)[::-1]: node for node in reversed(weight_products(graph))}
    tied = {}
    for node in lookups(graph):
        head = heads.get(tuple(node.inputs[0].const_value.shape))
        if head and np.array_equal(read(node.inputs[0]), read(head.inputs[1]).T):
            tied[node] = head
    return tied


def read_from_head(tied: dict[ir.Node, ir.Node]) -> list[ir.Node]:
    """Make tied lookups read their quantized head, and return those changed."""
    tables = dict[ir.Value, ir.Value]()
    for node, head in tied.items():
        add = Builder(node)
        ids = node.inputs[1]
        stored = add.main_graph.initializers
        names = ("weight.int8", "weight.fp16", "weight.zero_point", "weight.scale", "smoothing")
        int8, fp16, zero_point, scale, smoothing = (stored.get(f"{layer_of(head)}.{name}") for name in names)
        groups = stored.get(f"{layer_of(head)}.weight.groups4") or stored.get(f"{layer_of(head)}.weight.groups8")
        if groups:
            replace(node.outputs[0], _from_groups(add, groups, scale, ids, node.inputs[0].const_value.shape[1]))
            continue
        weight = int8 or fp16 or head.inputs[1]
        if weight not in tables:
            tables[weight] = add("Transpose", weight, perm=[1, 0])
        rows = add("Cast", add("Gather", tables[weight], ids), to=ir.DataType.FLOAT)
        if weight is int8:
            zero = read(zero_point)
            if zero:
                rows = add("Sub", rows, np.float32(zero))
            rows = add("Mul", rows, add("Gather", add("Reshape", scale, [-1, 1]), ids) if read(scale).ndim else scale)
            rows = add("Mul", rows, smoothing) if smoothing else rows
        replace(node.outputs[0], rows)
    return list(tied)


def _from_groups(add: Builder, groups: ir.Value, scales: ir.Value, ids: ir.Value, width: int) -> ir.Value:
    """Return the words' rows of a head that is stored for MatMulNBits, which holds each word's weights together."""
    levels, steps = (add("Cast", add("Gather", x, ids), to=ir.DataType.FLOAT) for x in (groups, scales))
    flat = add("Concat", add("Shape", ids), [-1], axis=0)
    levels = add("Unsqueeze", levels, [-1])
    steps = add("Unsqueeze", steps, [-2, -1])
    zero = np.float32(128)
    if groups.name.endswith("4"):  # each byte holds two neighbours, with the first in its low half
        high = add("Floor", add("Mul", levels, np.float32(1 / 16)))
        levels = add("Concat", add("Sub", levels, add("Mul", high, np.float32(16))), high, axis=-1)
        zero = np.float32(8)
    return add("Slice", add("Reshape", add("Mul", add("Sub", levels, zero), steps), flat), [0], [width], [-1])
