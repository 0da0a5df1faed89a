"""A language model's head is its word table, transposed. The file holds the head, and the words are read from it.

The runtime turns it back once, as it loads the file.
"""

import numpy as np
import onnx_ir as ir

from workbench.graph.edit import Builder, layer_of, read, replace, weight_products
from workbench.quantize.embeddings import lookups


def ties(graph: ir.Graph) -> dict[ir.Node, ir.Node]:
    """For each lookup in such a table, the head's product."""
    heads = {tuple(node.inputs[1].const_value.shape)[::-1]: node for node in weight_products(graph)}
    return {
        node: head
        for node in lookups(graph)
        if (head := heads.get(tuple(node.inputs[0].const_value.shape)))
        and np.array_equal(read(node.inputs[0]), read(head.inputs[1]).T)
    }


def read_from_head(tied: dict[ir.Node, ir.Node]) -> list[ir.Node]:
    """After the heads are quantized. Gives the lookups that it served: a 4-bit head's layout does not suit them."""
    served, tables = [], dict[ir.Value, ir.Value]()
    for node, head in tied.items():
        add, ids, stored = Builder(node), node.inputs[1], node.graph.initializers

        def part(name: str, stored: dict[str, ir.Value] = stored, head: ir.Node = head) -> ir.Value:
            return stored.get(f"{layer_of(head)}.{name}")

        if part("weight.int4"):
            continue
        weight = part("weight.int8") or part("weight.fp16") or head.inputs[1]
        if weight not in tables:
            tables[weight] = add("Transpose", weight, perm=[1, 0])
        rows = add("Cast", add("Gather", tables[weight], ids), to=ir.DataType.FLOAT)
        if weight is part("weight.int8"):
            if zero := read(part("weight.zero_point")):
                rows = add("Sub", rows, np.float32(zero))
            scale = part("weight.scale")
            rows = add("Mul", rows, add("Gather", add("Reshape", scale, [-1, 1]), ids) if read(scale).ndim else scale)
            rows = add("Mul", rows, part("smoothing")) if part("smoothing") else rows
        replace(node.outputs[0], rows)
        served.append(node)
    return served
