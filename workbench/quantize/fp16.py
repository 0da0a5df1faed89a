"""Half-precision weights. CPUs compute in float32, so the file halves and the speed stays."""

import numpy as np
import onnx_ir as ir

from workbench.core import Fault, Recipe, track
from workbench.graph.edit import Builder, layer_of, read
from workbench.quantize.calibrate import Ranges


def to_fp16(values: np.ndarray, layer: str) -> np.ndarray:
    peak = np.abs(values).max()
    if peak > np.finfo(np.float16).max:
        message = f"A weight of {peak:.3g} would overflow float16, which ends at 65504."
        raise Fault("non-finite", message, f"Keep this layer in float: keep_float=({layer!r},).", layer)
    return values.astype(np.float16)


def quantize(products: list[ir.Node], recipe: Recipe, ranges: dict[str, Ranges]) -> None:
    widened: dict[ir.Value, ir.Value] = {}
    for product in track(products):
        add = Builder(product)
        weight = product.inputs[1]
        layer = layer_of(product)
        if weight not in widened:
            half = add.constant(to_fp16(read(weight), layer), f"{layer}.weight.fp16")
            widened[weight] = add("Cast", half, to=ir.DataType.FLOAT)
        product.replace_input_with(1, widened[weight])
