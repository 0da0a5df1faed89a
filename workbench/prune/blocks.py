"""Block pruning: small tiles of each linear weight become zeros, and the rest is refitted to make up for them.

A sparse kernel can skip a whole tile, and still use vector instructions on those that stay.
"""

from pathlib import Path
from typing import Any

import torch

from workbench.inputs import Inputs
from workbench.models.loading import TaskModule
from workbench.models.structure import assign, matrix
from workbench.prune import ranking, strongest
from workbench.prune.grams import InputSums, by_block

ROUNDS = 3
ITERATIONS = 8


def refit(weight: torch.Tensor, goal: torch.Tensor, gram: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Refit the weight within a mask by least squares. It uses conjugate gradients, as each output has its own mask."""
    weight = weight * mask
    scaling = mask / gram.diagonal()
    residual = goal - weight @ gram
    direction = residual * scaling
    size = (residual.square() * scaling).sum(1, keepdim=True)
    for _ in range(ITERATIONS):
        change = direction @ gram
        step = size / (direction * change).sum(1, keepdim=True).clamp(min=1e-30)
        weight = weight.addcmul(step, direction)
        residual = residual.addcmul(step, change, value=-1)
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
    for sums in by_block(module, tokens, out, changing=True):
        for layer, each in sums.items():
            prune_layer(layer, each, block, sparsity)
