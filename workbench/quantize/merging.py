"""Joins the grouped products that read one input, such as query, key and value, into one product and a Split.

With one token at a time a product is over in microseconds, so starting its threads and rounding its input count.
"""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from workbench.graph.edit import CONTRIB, Builder, layer_of, read, replace, source
from workbench.quantize.int4 import zero_points


def merge_products(graph: ir.Graph) -> None:
    groups = defaultdict(list)
    for node in graph:
        if node.op_type == "MatMulNBits":
            groups[node.inputs[0], node.attributes.get_int("bits")].append(node)
    for (x, bits), nodes in groups.items():
        if len(nodes) > 1:
            _merge(x, bits, nodes)


def _merge(x: ir.Value, bits: int, nodes: list[ir.Node]) -> None:
    add = Builder(nodes[0])
    layer = layer_of(nodes[0])
    # Both have a row for each output, so the layers are stacked.
    all_integers = np.concatenate([read(node.inputs[1]) for node in nodes])
    all_scales = np.concatenate([_stored_scales(node) for node in nodes])
    integers = add.constant(all_integers, f"{layer}.merged.groups")
    scales = add.constant(all_scales, f"{layer}.merged.scale")
    operands = [integers, add("Cast", scales, to=ir.DataType.FLOAT)]
    if bits == 4:
        operands.append(zero_points(add, integers))

    outputs = [node.attributes.get_int("N") for node in nodes]
    options = {name: attribute.value for name, attribute in nodes[0].attributes.items()}
    options["N"] = sum(outputs)
    together = add("MatMulNBits", x, *operands, domain=CONTRIB, **options)
    parts = add.many("Split", [together, outputs], len(nodes), axis=-1)
    for node, part in zip(nodes, parts, strict=True):
        replace(node.outputs[0], part)


def _stored_scales(node: ir.Node) -> np.ndarray:
    widening = source(node.inputs[2], "Cast")
    return read(widening.inputs[0] if widening else node.inputs[2])
