"""Gathers the Gram matrix of each linear layer's inputs, a block at a time. Pruning and rounding both work from it.

Hidden states wait on disk between blocks, so memory holds one block's matrices and one batch.
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from workbench.core import report, track
from workbench.inputs import FixedShape, Inputs
from workbench.models.loading import TaskModule, tensors
from workbench.models.structure import find_blocks, matrix, prunable
from workbench.prune.hooks import flushing_denormals, mask_of, output_of, skipping, sublayers_of, unpadded
from workbench.prune.structured import BATCH_TOKENS

InputSums = tuple[torch.Tensor, torch.Tensor, int]
"""Over a layer's inputs x: sum(x x^T), sum(x), and their number."""
GRADIENT_TOKENS = 96
"""The most tokens that a gradient is followed through at once, since every layer's activations wait for it."""


def by_block(module: TaskModule, tokens: Inputs, scratch: Path, changing: bool) -> Iterator[dict[Any, InputSums]]:
    """Yield the sums for each block's linear layers. Layers with one input, like query and key, share theirs.

    If the caller is `changing` the layers, each block is run again, so that the next one sees what it now gives.
    """
    groups = tokens.by_length(BATCH_TOKENS)
    layers = set(prunable(module.model).values())
    stack = list(find_blocks(module.model).values())
    # Only a known stack, each block of which runs once, can be entered halfway.
    chained = sublayers_of(module, tokens)[0] and len(stack) == getattr(module.model.config, "num_hidden_layers", 0)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for depth, part in enumerate(stack or [module]):
            report(f"layer {depth + 1} of {len(stack) or 1}", depth / (len(stack) or 1))
            done = stack[:depth] if chained else []
            sums = dict[Any, Any]()
            members = [layer for layer in part.modules() if layer in layers]
            states = [Path(folder) / f"{index}.pt" for index in range(len(groups))]
            for group, state in zip(groups, states, strict=True):
                with ExitStack() as hooks, skipping(done, state):
                    batch = tensors(tokens.batch(group))
                    hook = _summing_hook(sums, mask_of(batch))
                    for layer in members:
                        hooks.enter_context(layer.register_forward_pre_hook(hook))
                    output = output_of(part, module, batch) if chained else module(**batch)
                if chained and not changing:
                    torch.save(output, state)
            unused = {x: (torch.eye(n := matrix(x).shape[1]), torch.zeros(n), 1) for x in members if x not in sums}
            yield {layer: x if isinstance(x, tuple) else sums[x] for layer, x in sums.items()} | unused
            for group, state in (
                zip(groups, states, strict=True) if chained and changing and part is not stack[-1] else ()
            ):
                with skipping(done, state):
                    torch.save(output_of(part, module, tensors(tokens.batch(group))), state)


def _summing_hook(sums: dict[Any, Any], mask: torch.Tensor) -> Any:
    """Return a hook that adds a layer's inputs to its sums, or else names the layer that has just read the same."""
    last: list[Any] = [None, None]

    def gather(layer: Any, args: Any) -> None:
        x = args[0]
        if x is last[0] and layer is not last[1] and sums.setdefault(layer, last[1]) is last[1]:
            return
        if isinstance(sums.get(layer), torch.nn.Module):  # it reads another input too, which goes uncounted
            return
        last[:] = x, layer
        with suppress(IndexError):  # not every layer's input has a row for each token
            x = unpadded(x, mask) if x.ndim == 3 else x
        x = x.reshape(-1, x.shape[-1])
        gram, total, count = sums.get(layer) or (torch.zeros(x.shape[1], x.shape[1]), 0, 0)
        sums[layer] = gram.addmm_(x.T, x), total + x.sum(0), count + len(x)

    return gather


def output_importance(module: TaskModule, tokens: Inputs) -> dict[Any, torch.Tensor]:
    """Return how much an error in each output of each linear layer matters: the sum of its squared gradients."""
    layers = list(prunable(module.model).values())
    sums = {layer: torch.zeros(len(matrix(layer))) for layer in layers}

    def watch(layer: Any, _: Any, output: torch.Tensor) -> torch.Tensor:
        def add(gradient: torch.Tensor) -> None:
            sums[layer] += gradient.flatten(0, -2).square().sum(0)

        output = output.requires_grad_().clone()
        output.register_hook(add)
        return output

    with ExitStack() as hooks, flushing_denormals():
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(watch))
        short = tokens.pinned(FixedShape(buckets=(GRADIENT_TOKENS,))) if tokens.unit == "tokens" else tokens
        for group in track(short.by_length(GRADIENT_TOKENS), "following the gradients"):
            batch = tensors(short.batch(group))
            module.task.scorer.pruning_signal(module(**batch), mask_of(batch)).sum().backward()
    return sums
