"""Dynamic INT8 for a PyTorch model: its linear layers and tables are swapped for integer ones."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.ao.nn.quantized.modules.linear import LinearPackedParams

from workbench.core import Recipe, track
from workbench.inputs import Inputs
from workbench.models.loading import TaskModule
from workbench.models.repairs import swap
from workbench.models.structure import LINEAR, matrix
from workbench.quantize import TINY, embeddings, int8, symmetric
from workbench.quantize.calibrate import Ranges, summary
from workbench.quantize.recipes import MIN_OUTPUTS, within
from workbench.quantize.smooth import choose_factors


class Int8Linear(torch.nn.Module):
    """An INT8 linear layer with a scale for each token, so that an output does not depend on the rest of the batch."""

    def __init__(self, integers: np.ndarray, scale: np.ndarray, bias: np.ndarray, factors: np.ndarray | None) -> None:
        super().__init__()
        for name, array in {"integers": integers, "scale": scale, "bias": bias, "factors": factors}.items():
            self.register_buffer(name, None if array is None else torch.tensor(array).contiguous())

    @property
    def weight(self) -> Any:
        """Return a stand-in, because some models ask a layer's weight for its type or device."""
        return self.bias

    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        rows = (x if self.factors is None else x * self.factors).reshape(-1, x.shape[-1])
        step = rows.abs().amax(1, keepdim=True).clamp_min(TINY) / 127
        sums = torch._int_mm((rows / step).round().to(torch.int8), self.integers)
        return torch.addcmul(self.bias, sums * step, self.scale).reshape(*x.shape[:-1], len(self.bias))


class PackedLinear(Int8Linear):
    """PyTorch's own dynamic kernel, which is fast on every CPU, but which only TorchScript can save."""

    def __init__(self, integers: np.ndarray, scale: np.ndarray, bias: np.ndarray, factors: np.ndarray | None) -> None:
        super().__init__(integers[:0], scale[:0], bias, factors)
        self.register_buffer("extremes", torch.linspace(-1, 1, len(integers))[None])
        choose_engine()
        scales = torch.tensor(scale).double()
        zeros = torch.zeros(len(scale), dtype=torch.long)
        self.packed = LinearPackedParams()
        weight = torch._make_per_channel_quantized_tensor(torch.tensor(integers).T.contiguous(), scales, zeros, 0)
        self.packed.set_weight_bias(weight, None)
        self.packed_bytes = integers.nbytes + scales.nbytes + zeros.nbytes
        # Without VNNI, one of the two sides must give up a bit.
        self.narrow_inputs = bool(integers.min() < -64 or integers.max() > 64)

    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        """The kernel takes one scale from all its rows. So each token is brought into the range from -1 to 1, and
        one more row holds both ends of that range, which makes the scale the same for every batch."""
        rows = (x if self.factors is None else x * self.factors).reshape(-1, x.shape[-1])
        largest = rows.abs().amax(1, keepdim=True).clamp_min(TINY)
        bounded = torch.cat([rows / largest, self.extremes])
        sums = torch.ops.quantized.linear_dynamic(bounded, self.packed._packed_params, self.narrow_inputs)
        return torch.addcmul(self.bias, sums[:-1], largest).reshape(*x.shape[:-1], len(self.bias))


class Int8Embedding(torch.nn.Module):
    def __init__(self, table: np.ndarray) -> None:
        super().__init__()
        for name, array in zip(("integers", "weight"), symmetric(table, 127, axis=1), strict=True):
            self.register_buffer(name, torch.tensor(array))  # the scales stand in as `weight`, for their type

    def forward(self: Any, ids: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.embedding(ids, self.integers) * torch.nn.functional.embedding(ids, self.weight)


def choose_engine() -> None:
    """Choose a quantized engine if none is set, as is the default on Apple Silicon."""
    if torch.backends.quantized.engine == "none":
        torch.backends.quantized.engine = "qnnpack"


def quantize(module: TaskModule, recipe: Recipe, calibration: Inputs, linear: type[Int8Linear]) -> None:
    """Swap in INT8 layers for those that calibration sees called. The model reads the others' weights directly."""
    kinds = (LINEAR if recipe.quantize != "none" else ()) + (torch.nn.Embedding,) * (recipe.embeddings != "fp32")
    layers = [x for name, x in module.model.named_modules() if type(x) in kinds and not within(name, recipe.keep_float)]
    seen = _record_inputs(module, layers, calibration) if layers else {}
    replacements: dict[Any, Any] = {}
    for layer, summaries in track(list(seen.items())):
        if isinstance(layer, torch.nn.Embedding):
            if layer.num_embeddings >= embeddings.MIN_ROWS:
                replacements[layer] = Int8Embedding(layer.weight.numpy())
        elif len(matrix(layer)) >= MIN_OUTPUTS:
            bias = np.zeros(len(matrix(layer)), np.float32) if layer.bias is None else layer.bias.numpy()
            calls = Ranges.of(np.stack(summaries, axis=1))
            replacements[layer] = linear(*rounded(matrix(layer).T.numpy(), bias, calls, recipe))
    swap(module, replacements)


def _record_inputs(module: TaskModule, layers: list[Any], inputs: Inputs) -> dict[Any, list[Any]]:
    seen: dict[Any, list[Any]] = defaultdict(list)

    def note(layer: Any, args: Any) -> None:
        x = args[0]
        seen[layer].append(summary(x.reshape(-1, x.shape[-1]).numpy()) if isinstance(layer, LINEAR) else None)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note))
        for group in track(inputs.in_order(1), "calibrating"):
            module.run(inputs.batch(group))
    return seen


def ranges(module: TaskModule, calibration: Inputs) -> dict[str, Ranges]:
    names = {layer: name for name, layer in module.model.named_modules() if type(layer) in LINEAR}
    seen = _record_inputs(module, list(names), calibration)
    return {names[layer]: Ranges.of(np.stack(summaries, axis=1)) for layer, summaries in seen.items()}


def rounded(
    weight: np.ndarray, bias: np.ndarray, seen: Ranges | None, recipe: Recipe
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
    """Return an inputs-by-outputs weight's integers, output scales, corrected bias and any smoothing factors."""
    factors = choose_factors(weight, seen, *int8.weight_grid(recipe)) if seen and recipe.smooth else None
    gain = np.ones(len(weight), np.float32) if factors is None else factors
    scaled = weight / gain[:, None]
    integers, scale = int8.rounded(scaled, recipe)
    if seen and recipe.smooth:
        bias = bias + (seen.mean * gain) @ (scaled - integers * scale)
    return integers, np.broadcast_to(scale.ravel(), bias.shape).copy(), bias, factors


def bytes_by_layer(model: torch.nn.Module) -> dict[str, int]:
    sizes = Counter({name: x.packed_bytes for name, x in model.named_modules() if isinstance(x, PackedLinear)})
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        sizes[name.rpartition(".")[0]] += tensor.nbytes
    return dict(sizes)
