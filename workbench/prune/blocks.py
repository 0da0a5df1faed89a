"""Block pruning: small tiles of each linear weight become zeros, and the rest is refitted to make up for them.

A sparse kernel can skip a whole tile, and still use vector instructions on those that stay.
"""

import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from workbench.core import report
from workbench.models.loading import TaskModule, tensors
from workbench.models.structure import assign, find_blocks, matrix, prunable
from workbench.prune import ranking, strongest
from workbench.prune.hooks import mask_of, output_of, skipping, sublayers_of, unpadded
from workbench.prune.structured import BATCH_TOKENS
from workbench.tasks import Inputs

ROUNDS, ITERATIONS = 3, 8
InputSums = tuple[torch.Tensor, torch.Tensor, int]
"""Over a layer's inputs x: sum(x x^T), sum(x), and their number."""


def refit(weight: torch.Tensor, goal: torch.Tensor, gram: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Refit the weight within a mask by least squares. It uses conjugate gradients, as each output has its own mask."""
    weight, scaling = weight * mask, mask / gram.diagonal()
    residual = goal - weight @ gram
    direction, size = residual * scaling, (residual.square() * scaling).sum(1, keepdim=True)
    for _ in range(ITERATIONS):
        change = direction @ gram
        step = size / (direction * change).sum(1, keepdim=True).clamp(min=1e-30)
        weight, residual = weight.addcmul(step, direction), residual.addcmul(step, change, value=-1)
        size, earlier = (residual.square() * scaling).sum(1, keepdim=True), size
        direction = residual * scaling + direction * (size / earlier.clamp(min=1e-30))
    return weight


def prune_layer(layer: Any, sums: InputSums, block: tuple[int, int], sparsity: float) -> None:
    """Zero a layer's weakest blocks in rounds, so a weight is judged after the others made up for earlier losses."""
    gram, total, count = sums
    whole = weight = matrix(layer)
    mean = total / count * (layer.bias is not None)  # the bias carries it
    gram = ranking.damp((gram / count).addr_(mean, mean, alpha=-1))
    goal = whole @ gram
    for done in range(1, ROUNDS + 1):
        scores = (weight.square() * gram.diagonal()).numpy()
        mask = strongest(scores, block, 1 - (1 - sparsity) ** (done / ROUNDS))
        weight = refit(weight, goal, gram, torch.tensor(mask))
    assign(layer, weight + 0.0, None if layer.bias is None else layer.bias.data + (whole - weight) @ mean)


def prune(module: TaskModule, tokens: Inputs, block: tuple[int, int], sparsity: float, out: Path) -> None:
    """Prune the model in place, layer by layer, each on the inputs that the pruned ones before it give."""
    batches = [tensors(tokens.batch(group)) for group in tokens.by_length(BATCH_TOKENS)]
    layers, stack = set(prunable(module.model).values()), list(find_blocks(module.model).values())
    # Only a known stack, each block of which runs once, can be entered halfway.
    chained = sublayers_of(module, tokens)[0] and len(stack) == getattr(module.model.config, "num_hidden_layers", 0)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        for depth, part in enumerate(stack or [module]):
            report(f"layer {depth + 1} of {len(stack) or 1}", depth / (len(stack) or 1))
            sums: dict[Any, Any] = {}
            done = stack[:depth] if chained else []
            states = [Path(scratch) / f"{index}.pt" for index in range(len(batches))]
            for batch, state in zip(batches, states, strict=True):
                with ExitStack() as hooks, skipping(done, state):
                    for layer in layers.intersection(part.modules()):
                        hooks.enter_context(layer.register_forward_pre_hook(_summing_hook(sums, mask_of(batch))))
                    output_of(part, module, batch) if chained else module(**batch)
            for layer in layers.intersection(part.modules()):
                width = matrix(layer).shape[1]
                prune_layer(layer, sums.pop(layer, (torch.eye(width), torch.zeros(width), 1)), block, sparsity)
            for batch, state in zip(batches, states, strict=True) if chained and part is not stack[-1] else ():
                with skipping(done, state):
                    torch.save(output_of(part, module, batch), state)


def _summing_hook(sums: dict[Any, Any], mask: torch.Tensor) -> Any:
    def gather(layer: Any, args: Any) -> None:
        x = args[0]
        with suppress(IndexError):  # not every layer's input has a row for each token
            x = unpadded(x, mask) if x.ndim == 3 else x
        x = x.reshape(-1, x.shape[-1])
        gram, total, count = sums.get(layer) or (torch.zeros(x.shape[1], x.shape[1]), 0, 0)
        sums[layer] = gram.addmm_(x.T, x), total + x.sum(0), count + len(x)

    return gather
