"""Translations of PyTorch operators that the tracing exporter lacks.

Each takes the graph that is being built, `g`, and then the operator's own arguments as values of that graph.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.onnx import symbolic_helper


def _constant(g: Any, value: float | list[int]) -> Any:
    return g.op("Constant", value_t=torch.tensor(value))


def expm1(g: Any, x: Any) -> Any:
    return g.op("Sub", g.op("Exp", x), _constant(g, 1.0))


@symbolic_helper.parse_args("v", "is", "v", "f")
def rms_norm(g: Any, x: Any, shape: list[int], weight: Any, epsilon: float | None) -> Any:
    epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
    last_axes = _constant(g, list(range(-len(shape), 0)))
    mean_square = g.op("ReduceMean", g.op("Pow", x, _constant(g, 2.0)), last_axes)
    normal = g.op("Div", x, g.op("Sqrt", g.op("Add", mean_square, _constant(g, epsilon))))
    return normal if weight.node().mustBeNone() else g.op("Mul", normal, weight)


def resize_with_antialias(mode: str, g: Any, x: Any, size: Any, align_corners: Any, *_: Any) -> Any:
    """With antialiasing PyTorch follows Pillow: the cubic's coefficient is -0.5, and nothing lies beyond the edge."""
    if size.node().mustBeNone() or symbolic_helper._parse_arg(align_corners, "b"):
        raise NotImplementedError("Resizing with antialias=True is exported only with a size and no align_corners.")
    sizes = g.op("Concat", g.op("Shape", x, end_i=2), g.op("Cast", size, to_i=torch.onnx.TensorProtoDataType.INT64), axis_i=0)
    unused = symbolic_helper._optional_input_placeholder_tensor(g)
    options = {"mode_s": mode, "antialias_i": 1, "cubic_coeff_a_f": -0.5, "exclude_outside_i": 1}
    return g.op("Resize", x, unused, unused, sizes, **options)


TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "aten::expm1": expm1,
    "aten::rms_norm": rms_norm,
    "aten::_upsample_bicubic2d_aa": partial(resize_with_antialias, "cubic"),
    "aten::_upsample_bilinear2d_aa": partial(resize_with_antialias, "linear"),
}


@contextmanager
def translated(opset: int) -> Iterator[None]:
    for name, translation in TRANSLATIONS.items():
        torch.onnx.register_custom_op_symbolic(name, translation, opset)
    try:
        yield
    finally:
        for name in TRANSLATIONS:
            torch.onnx.unregister_custom_op_symbolic(name, opset)
