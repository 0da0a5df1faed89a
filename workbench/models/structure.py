"""Finds a model's sub-layers, and physically removes heads and neurons from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from workbench.core import Fault
from workbench.models.families import FAMILIES, Part, guess

LINEAR = (torch.nn.Linear, Conv1D)


def matrix(layer: Any) -> torch.Tensor:
    """Return a view of the weight as outputs by inputs. GPT-2's Conv1D stores it the other way round."""
    return layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data


def assign(layer: Any, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
    if isinstance(layer, Conv1D):
        layer.nf, layer.nx = weight.shape
        weight = weight.T
    else:
        layer.out_features, layer.in_features = weight.shape
    layer.weight = torch.nn.Parameter(weight.contiguous(), layer.weight.requires_grad)
    if layer.bias is not None and bias is not None:
        layer.bias = torch.nn.Parameter(bias.contiguous(), layer.bias.requires_grad)


@dataclass
class Sublayer:
    """One attention or feed-forward. Its units are heads of `size` columns, or neurons of one."""

    block_name: str
    block: Any
    kind: str
    part: Part
    size: int

    @property
    def name(self) -> str:
        return f"{self.block_name}.{self.part.out_proj}"

    @property
    def out_proj(self) -> Any:
        return self.block.get_submodule(self.part.out_proj)

    @property
    def units(self) -> int:
        return matrix(self.out_proj).shape[1] // self.size

    @property
    def weights(self) -> int:
        layers = [self.out_proj, *(proj for _, proj in self._in_projs() if isinstance(proj, LINEAR))]
        return sum(layer.weight.numel() for layer in layers)

    def columns(self, units: list[int]) -> torch.Tensor:
        return _slices(units, self.size)

    def cut(self, kept: list[int]) -> None:
        """Keep these units. With none kept, one stays with zero weights, which the export then folds away."""
        units, left = self.units, kept or [0]
        for path, proj in self._in_projs():
            length = len(proj if isinstance(proj, torch.Tensor) else matrix(proj)) // self.part.stacked
            rows = torch.cat([_slices(left, length // units) + i * length for i in range(self.part.stacked)])
            if isinstance(proj, torch.Tensor):
                owner, _, name = path.rpartition(".")
                setattr(self.block.get_submodule(owner), name, torch.nn.Parameter(proj[rows], proj.requires_grad))
            else:
                assign(proj, matrix(proj)[rows], None if proj.bias is None else proj.bias.data[rows])
        assign(self.out_proj, matrix(self.out_proj)[:, self.columns(left)] * bool(kept), None)
        if self.part.resize:
            self.part.resize(self.block, left, self.size)

    def _in_projs(self) -> Iterator[tuple[str, Any]]:
        for path in self.part.in_projs:
            proj = reduce(lambda owner, name: getattr(owner, name, None), path.split("."), self.block)
            if proj is not None:
                yield path, proj


def find_blocks(model: Any) -> dict[str, Any]:
    """Return the transformer blocks in order: the members of the innermost module lists that hold linear layers."""
    lists = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and any(isinstance(layer, LINEAR) for layer in module.modules())
    }
    stacks = {name: module for name, module in lists.items() if not isinstance(module[0], LINEAR)}
    return {
        f"{name}.{index}": block
        for name, blocks in stacks.items()
        if not any(other.startswith(f"{name}.") for other in stacks)
        for index, block in enumerate(blocks)
    }


def block_linears(model: Any) -> list[Any]:
    return [layer for block in find_blocks(model).values() for layer in block.modules() if isinstance(layer, LINEAR)]


def prunable(model: Any) -> dict[str, Any]:
    """Return the blocks' linear layers by name, or all linear layers in a model that has no blocks."""
    inside = set(block_linears(model))
    layers = {name: x for name, x in model.named_modules() if isinstance(x, LINEAR) and (x in inside or not inside)}
    if not layers:
        raise Fault("unsupported-op", "The model has no linear layers.", "Run without pruning.")
    return layers


def find_sublayers(model: Any) -> list[Sublayer]:
    """Return the model's attention and feed-forward sub-layers, in the order in which they run."""
    config: Any = getattr(model, "config", None)
    found = []
    for name, block in find_blocks(model).items() if hasattr(config, "model_type") else ():
        family = FAMILIES.get(config.model_type) or guess(block, config.hidden_size)
        if family is None:
            continue
        if family.attention and not getattr(config, "talking_head", False):
            size = getattr(config, "attention_head_size", config.hidden_size // config.num_attention_heads)
            found.append(Sublayer(name, block, "heads", family.attention, size))
        found.append(Sublayer(name, block, "neurons", family.feed_forward, 1))
    return found


def _slices(units: list[int], size: int) -> torch.Tensor:
    return (torch.tensor(units, dtype=torch.long)[:, None] * size + torch.arange(size)).flatten()


def linear_weights(model: Any) -> dict[str, np.ndarray]:
    """Return each linear layer's weight, as outputs by inputs."""
    return {name: matrix(layer).numpy() for name, layer in model.named_modules() if isinstance(layer, LINEAR)}
