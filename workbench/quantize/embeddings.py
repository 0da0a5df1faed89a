"""Quantizes embedding tables. Only the rows that are looked up are ever turned back into floats."""

from math import gcd

import numpy as np
import onnx_ir as ir

from workbench.core.progress import in_lanes
from workbench.graph.edit import Builder, is_float_matrix, layer_of, read, replace
from workbench.graph.subgraphs import main_graph
from workbench.quantize import INT4_ZERO_POINT, Quantized, four_bits, pack, symmetric
from workbench.quantize.fp16 import to_fp16

GROUP = 64
MIN_ROWS = 16
"""A table of token types has two rows: nothing to gain, and its error would reach every token."""
ROWS_AT_ONCE = 512
PER_BYTE = {"int4": 2, "int2": 4}
DIGIT_VALUES = np.array([1, 4, 16, 64])
"""A byte of 2-bit numbers is a number of four digits in base 4."""
FLOAT = ir.DataType.FLOAT


def lookups(graph: ir.Graph) -> list[ir.Node]:
    """Return the nodes that look up rows in an embedding table."""
    found = []
    for node in graph.all_nodes():
        if node.op_type != "Gather" or node.attributes.get_int("axis", 0) != 0:
            continue
        table = node.inputs[0]
        if is_float_matrix(table) and table.const_value.shape[0] >= MIN_ROWS:
            found.append(node)
    return found


def quantize(nodes: list[ir.Node], width: str) -> None:
    """Quantize the tables to `width`. Only the largest goes below 8 bits: every text shares the same few positions."""
    if not nodes:
        return
    all_lookups = lookups(main_graph(nodes[0].graph))
    largest = max((node.inputs[0].const_value.size for node in all_lookups), default=0)
    stored: dict[ir.Value, dict[str, ir.Value]] = {}  # GPT-2 looks up words and token types in one table
    for node in nodes:
        add = Builder(node)
        table, ids = node.inputs
        layer = layer_of(node)
        columns = table.const_value.shape[1]
        kind = width
        if width in PER_BYTE and (table.const_value.size < largest or columns % PER_BYTE[width]):
            kind = "int8"
        if table not in stored:
            arrays = _encode(read(table), kind, layer)
            stored[table] = {name: add.constant(array, f"{layer}.weight.{name}") for name, array in arrays.items()}

        rows = look_up(add, stored[table][kind], ids)
        if kind == "int8":
            scales = look_up(add, stored[table]["scale"], ids)  # (..., 1)
            rows = add("Mul", rows, scales)
        elif kind == "int4":
            scales = look_up(add, stored[table]["scale"], ids)  # (..., groups, 1)
            groups = add("Mul", unpack(add, rows), scales)  # (..., groups, group size)
            shape = add("Concat", add("Shape", ids), [columns], axis=0)
            rows = add("Reshape", groups, shape)
        elif kind == "int2":
            levels = add("Reshape", _unpack_two_bits(add, rows), add("Concat", add("Shape", ids), [columns], axis=0))
            scales = look_up(add, stored[table]["scale"], ids)  # (..., 1)
            rows = add("Add", add("Mul", levels, scales), stored[table]["mean"])
        replace(node.outputs[0], rows)


def _encode(table: np.ndarray, kind: str, layer: str) -> dict[str, np.ndarray]:
    """Return the arrays to store for a table of shape (rows, columns), by the last part of their names."""
    if kind == "fp16":
        return {kind: to_fp16(table, layer)}
    if kind == "int2":
        return _two_bits(table)
    group_size = gcd(GROUP, table.shape[1])

    def round_rows(start: int) -> Quantized:
        rows = table[start : start + ROWS_AT_ONCE]
        if kind == "int8":
            return symmetric(rows, 127, axis=1)
        integers, scales = four_bits(rows.reshape(len(rows), -1, group_size))
        first_half, second_half = np.split(integers, 2, axis=-1)
        return Quantized(pack(first_half, second_half), to_fp16(scales, layer))

    parts = list(in_lanes(round_rows, range(0, len(table), ROWS_AT_ONCE)))
    integers = np.concatenate([part.integers for part in parts])
    scales = np.concatenate([part.scale for part in parts])
    return {kind: integers, "scale": scales}


def _two_bits(table: np.ndarray) -> dict[str, np.ndarray]:
    """Round each row, less the mean row, to -1.5, -0.5, 0.5 or 1.5 times a scale.

    With so few levels, it pays to clip: for normal values, the best step is one standard deviation.
    """
    mean = table.mean(0)
    packed = []
    scales = []
    for start in range(0, len(table), ROWS_AT_ONCE):
        rows = table[start : start + ROWS_AT_ONCE] - mean
        step = np.sqrt(np.square(rows).mean(1, keepdims=True)).clip(min=1e-12)
        digits = np.floor(rows / step).clip(-2, 1) + 2  # from 0 to 3
        levels = digits - 1.5
        scales.append((levels * rows).sum(1, keepdims=True) / np.square(levels).sum(1, keepdims=True))  # least squares
        packed.append((digits.reshape(len(rows), -1, 4) @ DIGIT_VALUES).astype(np.uint8))
    return {"int2": np.concatenate(packed), "scale": np.concatenate(scales), "mean": mean}


def _unpack_two_bits(add: Builder, packed: ir.Value) -> ir.Value:
    """Turn bytes, given as floats, into their four levels, along a new last axis."""
    shifted = add("Floor", add("Div", add("Unsqueeze", packed, [-1]), DIGIT_VALUES.astype(np.float32)))
    higher_digits = add("Mul", add("Floor", add("Mul", shifted, np.float32(1 / 4))), np.float32(4))
    return add("Sub", add("Sub", shifted, higher_digits), np.float32(1.5))


def look_up(add: Builder, table: ir.Value, ids: ir.Value) -> ir.Value:
    """Return the rows of a table as floats, whatever type it is stored in."""
    rows = add("Gather", table, ids)
    return rows if table.dtype == FLOAT else add("Cast", rows, to=FLOAT)


def unpack(add: Builder, packed: ir.Value) -> ir.Value:
    """Turn bytes, given as floats, into numbers from -8 to 7: along the last axis, the low halves and then the high.

    These ordinary operators are far faster than the runtime's GatherBlockQuantized.
    """
    high = add("Floor", add("Mul", packed, np.float32(1 / 16)))
    low = add("Sub", packed, add("Mul", high, np.float32(16)))
    both = add("Concat", low, high, axis=-1)
    return add("Sub", both, np.float32(INT4_ZERO_POINT))
