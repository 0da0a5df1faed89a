"""The repairs that a recipe can name. Each is made on the copy of the model that a stage has loaded."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch.ao.nn.quantized import Embedding as QuantizedEmbedding
from torch.ao.nn.quantized.dynamic import Linear as QuantizedLinear
from torch.overrides import TorchFunctionMode

FILL_OPERATORS = {
    "constant_pad_nd", "pad", "full", "full_like", "new_full", "fill_", "masked_fill", "masked_fill_", "scatter",
    "scatter_",
}  # fmt: skip


def intercept_functions(handler: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Send Function.apply calls to `handler`. The base class is patched, as users may hold `apply` by another name."""
    return mock.patch.object(torch.autograd.Function.__mro__[1], "apply", classmethod(handler), create=True)


def call_forward(function: Any, *args: Any, **named: Any) -> Any:
    """Call an autograd.Function's forward() directly. What it saves for the backward pass is discarded."""
    if function.setup_context is torch.autograd.Function.setup_context:
        args = (mock.MagicMock(needs_input_grad=(False,) * len(args)), *args)
    return function.forward(*args, **named)


class CastBools(TorchFunctionMode):
    """Casts bool fill values to 0 or 1, because the tracer has no operator that fills with a bool."""

    def __init__(self, on_cast: Callable[[str], Any] = str) -> None:
        super().__init__()
        self.on_cast = on_cast

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = dict(kwargs or {})
        values = [key for key in ("value", "fill_value") if isinstance(kwargs.get(key), bool)]
        if name in FILL_OPERATORS and (values or any(isinstance(value, bool) for value in args)):
            self.on_cast(name)
            args = [int(value) if isinstance(value, bool) else value for value in args]
            kwargs |= {key: int(kwargs[key]) for key in values}
            if name == "full" and kwargs.get("dtype") is None:
                kwargs["dtype"] = torch.bool
        return func(*args, **kwargs)


def swap(model: torch.nn.Module, replacements: dict[Any, Any]) -> None:
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child in replacements:
                setattr(parent, name, replacements[child])


def sparse_encoders(model: torch.nn.Module) -> list[Any]:
    """Return the models within this one that are set up for block-sparse attention."""
    encoders = [x for x in model.modules() if hasattr(x, "set_attention_type") and hasattr(x, "embeddings")]
    return [encoder for encoder in encoders if encoder.attention_type == "block_sparse"]


def full_attention(model: torch.nn.Module) -> None:
    for encoder in sparse_encoders(model):
        encoder.set_attention_type("original_full")
        encoder.config.attention_type = "original_full"


def quantized_layers(model: torch.nn.Module) -> dict[str, Any]:
    return {name: x for name, x in model.named_modules() if isinstance(x, QuantizedLinear | QuantizedEmbedding)}


def unpack_quantized(model: torch.nn.Module) -> None:
    """Swap quantized layers for float ones holding exactly integer times scale, so the quantizers can recover both."""
    floats: dict[Any, Any] = {}
    for layer in quantized_layers(model).values():
        weight = layer.weight().dequantize()
        if isinstance(layer, QuantizedEmbedding):
            floats[layer] = torch.nn.Embedding.from_pretrained(weight)
            continue
        outputs, inputs = weight.shape
        linear = torch.nn.Linear(inputs, outputs, bias=layer.bias() is not None, device="meta")
        linear.weight = torch.nn.Parameter(weight, requires_grad=False)
        if layer.bias() is not None:
            linear.bias = torch.nn.Parameter(layer.bias().detach(), requires_grad=False)
        floats[layer] = linear
    swap(model, floats)


ONCE = {"full-attention": full_attention, "unpack-quantized": unpack_quantized}
AROUND_CALLS: dict[str, Callable[[], Any]] = {
    "inline-functions": lambda: intercept_functions(call_forward),
    "cast-bools": CastBools,
}
