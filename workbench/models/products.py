"""Quicker float32 matrix products for long work in PyTorch. Nothing that is timed or verified uses them.

PyTorch multiplies with Intel's MKL, which runs at about half speed on AMD processors. Its other library, oneDNN, does
not, and gives the same results up to float rounding.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

SMALLEST_SIDE = 64
"""A product with a shorter side than this gains less than the conversion to oneDNN's tensors costs."""


def quick_products() -> AbstractContextManager[Any]:
    is_amd = "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
    is_held_back = is_amd and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return ThroughOneDnn() if is_held_back else nullcontext()


class ThroughOneDnn(TorchFunctionMode):
    """Sends large products to oneDNN, which PyTorch uses for any tensor that is in that library's layout."""

    def __torch_function__(self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is linear and not kwargs and _is_large(args[0], args[1]):
            return _linear(*args)
        if function is Tensor.matmul and not kwargs and args[1].ndim == 2 and _is_large(args[0], args[1]):
            return _linear(args[0], args[1].T)
        if function is torch.addmm and not kwargs and args[0].ndim == 1 and _is_large(args[1], args[2]):  # GPT-2
            return _linear(args[1], args[2].T, args[0])
        if function is Tensor.addmm_ and (kwargs or {}).keys() <= {"alpha"} and _is_large(args[1], args[2]):
            return args[0].add_(_linear(args[1], args[2].T), **(kwargs or {}))
        return function(*args, **(kwargs or {}))


def _is_large(x: Tensor, weight: Tensor) -> bool:
    is_plain = all(each.dtype == torch.float32 and each.layout == torch.strided for each in (x, weight))
    if not is_plain or x.is_nested or weight.ndim != 2 or weight.requires_grad or torch.is_autocast_enabled("cpu"):
        return False
    return min(*weight.shape, x.shape[:-1].numel()) >= SMALLEST_SIDE


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = x.flatten(0, -2).to_mkldnn()
    return linear(rows, weight, bias).to_dense().unflatten(0, x.shape[:-1])
