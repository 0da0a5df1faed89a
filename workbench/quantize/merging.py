"""Joins the grouped products that read one input, such as query, key and value, into one product and a Split.

With one token at a time a product is over in microseconds, so starting its threads and rounding its input count.
"""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from workbench.graph.edit import CONTRIB, Builder, layer_of, read, replace, source


def merge_products(graph: ir.Graph) -> None:
    groups = defaultdict(list)
    for node in graph:
        if node.op_type == "MatMulNBits":
            groups[node.inputs[0], node.attributes.get_int("bits")].append(node)
    for (x, _), (first, *others) in groups.items():
        if others:
            add, nodes, layer = Builder(first), (first, *others), layer_of(first)
            halves = [source(node.inputs[2], "Cast") for node in nodes]
            stored = [(half or node).inputs[0 if half else 2] for half, node in zip(halves, nodes, strict=True)]
            levels = add.constant(np.concatenate([read(node.inputs[1]) for node in nodes]), f"{layer}.merged.groups")
            scales = add.constant(np.concatenate(list(map(read, stored))), f"{layer}.merged.scale")
            sizes = [node.attributes.get_int("N") for node in nodes]
            options = {name: x.value for name, x in first.attributes.items()} | {"N": sum(sizes)}
            together = add(
                "MatMulNBits", x, levels, add("Cast", scales, to=ir.DataType.FLOAT), domain=CONTRIB, **options
            )
            for node, part in zip(nodes, add.many("Split", [together, sizes], len(nodes), axis=-1), strict=True):
                replace(node.outputs[0], part)
