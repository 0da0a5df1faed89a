"""An encoder's residual stream: which layers write to it and read from it, and how it is carried in another basis."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from workbench.core import Fault
from workbench.models.structure import assign, block_linears


class MatrixNorm(nn.Module):
    """A LayerNorm whose gain is a matrix, which takes the stream from one basis to the next."""

    def __init__(self, width: int, next_width: int, eps: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, eps)
        self.gain = nn.Linear(width, next_width)

    def forward(self, stream: Tensor) -> Tensor:
        return self.gain(self.norm(stream))


@dataclass
class Stretch:
    """The stream from one LayerNorm on it to the next, which is only added to and so must keep one basis.

    A post-norm model has a stretch for each sub-layer. In a pre-norm model, one runs through all the layers.
    """

    writers: list[Any] = field(default_factory=list)
    """The embedding tables or the output projections whose results are added to it."""
    readers: list[Any] = field(default_factory=list)
    """The linear layers that read it as it is."""
    branches: dict[Any, list[Any]] = field(default_factory=dict)
    """Each LayerNorm that reads it and leaves it as it is, with the linear layers that read that norm."""
    end: Any = None

    @property
    def width(self) -> int:
        return len(getattr(self.end, "norm", self.end).weight)


def stretches(model: Any, run: Callable[[], Any]) -> list[Stretch]:
    """Return the stretches of the stream, found by watching which tensors are added together while `run` runs."""
    calls: list[tuple[Any, Tensor, Tensor]] = []
    inner = {layer for norm in model.modules() if isinstance(norm, MatrixNorm) for layer in norm.children()}
    with ExitStack() as hooks, torch.no_grad():
        for layer in set(model.modules()) - inner:
            if isinstance(layer, nn.Embedding | nn.Linear | nn.LayerNorm | MatrixNorm):
                hooks.enter_context(layer.register_forward_hook(lambda m, x, y: calls.append((m, x[0], y.clone()))))
        run()
    in_blocks = set(block_linears(model)) - inner
    order = [call[0] for call in calls]
    last = max(index for index, layer in enumerate(order) if layer in in_blocks)
    norms = [index for index, layer in enumerate(order) if isinstance(layer, nn.LayerNorm | MatrixNorm)]
    norms = norms[: 1 + sum(index < last for index in norms)]
    tables = calls[: norms[0]] if norms else []
    if not norms or norms[-1] < last or not _equal(calls[norms[0]][1], sum(output for *_, output in tables)):
        raise _unsupported("its embeddings are not just added up and normalised")

    found = [Stretch([table for table, *_ in tables])]
    for here, following in pairwise(norms):
        norm, before, after = calls[here]
        between = [call for call in calls[here + 1 : following] if call[0] in in_blocks]
        added = between[-1][2] if between else 0
        readers = [layer for layer, given, _ in between[:-1] if _equal(given, after)]
        if torch.is_tensor(added) and added.shape != after.shape:
            raise _unsupported("its embeddings have a width of their own")
        if _equal(calls[following][1], after + added):
            found[-1].end = norm
            found.append(Stretch(readers=readers))
        elif _equal(calls[following][1], before + added):
            found[-1].branches[norm] = readers
        else:
            raise _unsupported("its layers do more than add to the stream")
        if len(readers) < len(between) - 1 or any(order.count(layer) > 1 for layer, *_ in between):
            raise _unsupported("its layers are shared, or read more than the stream")
        found[-1].writers += [layer for layer, *_ in between[-1:]]
    found[-1].end = order[norms[-1]]
    return found


def rebase(model: Any, found: list[Stretch], bases: list[tuple[Tensor, Tensor]]) -> None:
    """Carry each stretch as `encode @ x` in place of x, where `decode @ encode @ x` is close to x.

    A LayerNorm cannot tell, as long as `decode` keeps lengths and takes a constant vector to a constant vector. Its
    gain and the change of basis become one matrix. The last norm gives the original width again, for the head.
    """
    paths = {layer: path for path, layer in model.named_modules()}
    for stretch, (encode, decode), following in zip(found, bases, [*bases[1:], None], strict=True):
        shrink = decode.shape[1] / len(decode)
        for layer in stretch.writers:
            if isinstance(layer, nn.Embedding):
                layer.weight = nn.Parameter(layer.weight.data @ encode.T, False)
            else:
                assign(layer, encode @ layer.weight.data, None if layer.bias is None else encode @ layer.bias.data)
        for layer in stretch.readers:
            assign(layer, layer.weight.data @ decode, None)
        for norm, readers in stretch.branches.items():
            model.set_submodule(paths[norm], nn.LayerNorm(len(encode), norm.eps / shrink))
            for layer in readers:
                _set_affine(layer, *_after_norm(norm, decode, layer))
        plain = getattr(stretch.end, "norm", stretch.end)
        weight, bias = _after_norm(plain, decode, getattr(stretch.end, "gain", None))
        if following:
            weight = following[0] @ weight
            bias = following[0] @ bias
        end = MatrixNorm(len(encode), len(bias), plain.eps / shrink)
        model.set_submodule(paths[stretch.end], end)
        _set_affine(end.gain, weight, bias)
    model.eval().requires_grad_(False)


def norms_of(model: Any) -> dict[str, float]:
    """Return the epsilon of each LayerNorm of a narrowed model, by path, or nothing for any other model."""
    if not any(isinstance(layer, MatrixNorm) for layer in model.modules()):
        return {}
    return {path: layer.eps for path, layer in model.named_modules() if isinstance(layer, nn.LayerNorm)}


def resize(model: Any, norms: dict[str, float], shapes: dict[str, list[int]]) -> None:
    """Give a model that was built from its config the layers of a narrowed one, ready for its weights to be loaded."""
    for path, eps in norms.items():
        (width,) = shapes[f"{path}.weight"]
        owner = path.removesuffix(".norm")
        gain = shapes.get(f"{owner}.gain.weight")
        if gain:
            model.set_submodule(owner, MatrixNorm(width, gain[0], eps))
        else:
            model.set_submodule(path, nn.LayerNorm(width, eps, bias=f"{path}.bias" in shapes))
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Embedding) and (shape := shapes.get(f"{path}.weight")):
            layer.weight = nn.Parameter(torch.empty(shape))
            layer.embedding_dim = shape[1]
        elif isinstance(layer, nn.Linear) and (shape := shapes.get(f"{path}.weight")):
            if f"{path}.bias" in shapes:
                layer.bias = nn.Parameter(torch.empty(shape[0]))
            assign(layer, torch.empty(shape), None)


def _after_norm(norm: Any, decode: Tensor, layer: Any) -> tuple[Tensor, Tensor]:
    """Return the weight and bias that give `layer(norm(x))` from a plain LayerNorm of the narrow stream."""
    weight = norm.weight.data[:, None] * decode * math.sqrt(len(decode) / decode.shape[1])
    bias = torch.zeros(len(decode)) if norm.bias is None else norm.bias.data
    return (weight, bias) if layer is None else (layer.weight.data @ weight, layer(bias).detach())


def _set_affine(layer: Any, weight: Tensor, bias: Tensor) -> None:
    layer.bias = nn.Parameter(bias)
    assign(layer, weight, bias)


def _equal(ours: Tensor, theirs: Any) -> bool:
    return ours.shape == getattr(theirs, "shape", None) and bool((ours - theirs).norm() <= 1e-4 * ours.norm())


def _unsupported(reason: str) -> Fault:
    return Fault("unsupported-op", f"This model cannot be narrowed, because {reason}.", "Leave the width out.")
