"""Narrow embedding tables. Only the rows that are looked up are ever turned back into floats."""

from math import gcd

import numpy as np
import onnx_ir as ir

from workbench.compress.fp16 import halve
from workbench.compress.numbers import four_bits, pack, symmetric
from workbench.graph.edit import Builder, is_constant, layer_of, read, replace

GROUP = 64
MIN_ROWS = 16
"""A table of token types has two rows: nothing to gain, and its error would reach every token."""
ROWS_AT_ONCE = 4096
FLOAT = ir.DataType.FLOAT


def lookups(graph: ir.Graph) -> list[ir.Node]:
    return [
        node
        for node in graph
        if node.op_type == "Gather"
        and node.attributes.get_int("axis", 0) == 0
        and is_constant(node.inputs[0], 2)
        and node.inputs[0].const_value.dtype == FLOAT
        and node.inputs[0].const_value.shape[0] >= MIN_ROWS
    ]


def narrow(nodes: list[ir.Node], width: str) -> None:
    """Only the largest table goes to 4 bits. Every text shares the same few positions, so those keep 8."""
    largest = max((node.inputs[0].const_value.size for node in lookups(nodes[0].graph)), default=0) if nodes else 0
    for node in nodes:
        add, table, layer = Builder(node), read(node.inputs[0]), layer_of(node)
        if width == "fp16":
            rows = _look_up(add, halve(table, layer), "fp16")
        elif width == "int4" and table.size == largest and table.shape[1] % 2 == 0:
            rows = _four_bits(add, table)
        else:
            integers, scales = symmetric(table, 127, axis=1)
            rows = add("Mul", _look_up(add, integers, "int8"), _look_up(add, scales, "scale"))
        replace(node.outputs[0], rows)


def _look_up(add: Builder, table: np.ndarray, suffix: str) -> ir.Value:
    rows = add("Gather", add.constant(table, f"{layer_of(add.before)}.weight.{suffix}"), add.before.inputs[1])
    return rows if table.dtype == np.float32 else add("Cast", rows, to=FLOAT)


def _four_bits(add: Builder, table: np.ndarray) -> ir.Value:
    """Unpacked by ordinary operators, which take far less time than the runtime's GatherBlockQuantized."""
    group = gcd(GROUP, table.shape[1])
    groups = table.reshape(len(table), -1, group)
    parts = [four_bits(groups[start : start + ROWS_AT_ONCE]) for start in range(0, len(table), ROWS_AT_ONCE)]
    levels, scales = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    packed = _look_up(add, pack(levels[..., : group // 2], levels[..., group // 2 :]), "int4")
    high = add("Floor", add("Mul", packed, np.float32(1 / 16)))
    low = add("Sub", packed, add("Mul", high, np.float32(16)))
    signed = add("Sub", add("Concat", low, high, axis=-1), np.float32(8))
    rows = add("Mul", signed, _look_up(add, halve(scales, layer_of(add.before)), "scale"))
    return add("Reshape", rows, add("Concat", add("Shape", add.before.inputs[1]), [table.shape[1]], axis=0))
