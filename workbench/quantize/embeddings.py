"""Quantizes embedding tables. Only the rows that are looked up are ever turned back into floats."""

from math import gcd

import numpy as np
import onnx_ir as ir

from workbench.core.progress import in_lanes
from workbench.graph.edit import Builder, is_float_matrix, layer_of, read, replace
from workbench.graph.subgraphs import main_graph
from workbench.quantize import four_bits, pack, symmetric
from workbench.quantize.fp16 import to_fp16

GROUP = 64
MIN_ROWS = 16
"""A table of token types has two rows: nothing to gain, and its error would reach every token."""
ROWS_AT_ONCE = 512
FLOAT = ir.DataType.FLOAT


def lookups(graph: ir.Graph) -> list[ir.Node]:
    gathers = [x for x in graph.all_nodes() if x.op_type == "Gather" and x.attributes.get_int("axis", 0) == 0]
    return [x for x in gathers if is_float_matrix(x.inputs[0]) and x.inputs[0].const_value.shape[0] >= MIN_ROWS]


def quantize(nodes: list[ir.Node], width: str) -> None:
    """Quantize the tables to `width`. Only the largest goes to 4 bits: every text shares the same few positions."""
    if not nodes:
        return
    largest = max((node.inputs[0].const_value.size for node in lookups(main_graph(nodes[0].graph))), default=0)
    stored: dict[ir.Value, list[ir.Value]] = {}  # GPT-2 looks up words and token types in one table
    for node in nodes:
        add = Builder(node)
        (table, ids) = node.inputs
        layer = layer_of(node)
        columns = table.const_value.shape[1]
        kind = "int8" if width == "int4" and (table.const_value.size < largest or columns % 2) else width
        if table not in stored:
            parts = _encode(read(table), kind, layer)
            stored[table] = [add.constant(part, f"{layer}.weight.{suffix}") for suffix, part in parts.items()]
        rows, *scales = (_look_up(add, part, ids) for part in stored[table])
        if kind == "int4":
            rows = add("Mul", _unpack(add, rows), *scales)
            rows = add("Reshape", rows, add("Concat", add("Shape", ids), [columns], axis=0))
        elif kind == "int8":
            rows = add("Mul", rows, *scales)
        replace(node.outputs[0], rows)


def _encode(table: np.ndarray, kind: str, layer: str) -> dict[str, np.ndarray]:
    if kind == "fp16":
        return {kind: to_fp16(table, layer)}
    group = gcd(GROUP, table.shape[1])

    def rounded(start: int) -> tuple[np.ndarray, np.ndarray]:
        rows = table[start : start + ROWS_AT_ONCE]
        if kind == "int8":
            return symmetric(rows, 127, axis=1)
        levels, scales = four_bits(rows.reshape(len(rows), -1, group))
        return pack(levels[..., : group // 2], levels[..., group // 2 :]), to_fp16(scales, layer)

    parts = zip(*in_lanes(rounded, range(0, len(table), ROWS_AT_ONCE)), strict=True)
    return dict(zip((kind, "scale"), map(np.concatenate, parts), strict=True))


def _look_up(add: Builder, table: ir.Value, ids: ir.Value) -> ir.Value:
    rows = add("Gather", table, ids)
    return rows if table.dtype == FLOAT else add("Cast", rows, to=FLOAT)


def _unpack(add: Builder, packed: ir.Value) -> ir.Value:
    """Unpack 4-bit pairs with ordinary operators, which are far faster than the runtime's GatherBlockQuantized."""
    high = add("Floor", add("Mul", packed, np.float32(1 / 16)))
    low = add("Sub", packed, add("Mul", high, np.float32(16)))
    return add("Sub", add("Concat", low, high, axis=-1), np.float32(8))
