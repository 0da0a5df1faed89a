"""Block pruning: small tiles of each linear weight become zeros, and the rest is refitted to make up for them.

A sparse kernel can skip a whole tile, and still use vector instructions on those that stay.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.inputs import Inputs
from workbench.models.loading import TaskModule
from workbench.models.structure import assign, matrix
from workbench.prune import ranking, strongest
from workbench.prune.grams import InputSums, by_block

ROUNDS = 3
ITERATIONS = 8


def prune_weight(original: Tensor, gram: Tensor, block: tuple[int, int], sparsity: float) -> Tensor:
    """Return the weight, of shape (outputs, inputs), with its least important blocks at zero and the rest refitted.

    `gram` is the Gram matrix of the layer's inputs, of shape (inputs, inputs). The blocks go in rounds, so that a
    weight is judged after the others have made up for the earlier losses.
    """
    target = original @ gram
    weight = original
    for round_number in range(1, ROUNDS + 1):
        density = (1 - sparsity) ** (round_number / ROUNDS)  # each round keeps the same share of what is left
        importance = weight.square() * gram.diagonal()  # large weights on large activations
        mask = strongest(importance.numpy(), block, 1 - density)
        weight = refit(weight, target, gram, torch.tensor(mask))
    return weight + 0.0  # a masked negative weight is -0.0, and this makes it a plain zero


def refit(weight: Tensor, target: Tensor, gram: Tensor, mask: Tensor) -> Tensor:
    """Return the weight that is zero outside `mask`, and inside it approaches `weight @ gram == target`.

    Those are the normal equations of least squares. Each output has its own mask, and so its own system of equations.
    Preconditioned conjugate gradients work on all of them at once. `gram` has shape (inputs, inputs), and the other
    arguments (outputs, inputs).
    """
    weight = weight * mask
    preconditioner = mask / gram.diagonal()  # zero outside the mask, so that no step leaves it
    residual = target - weight @ gram
    direction = residual * preconditioner
    squared_norm = (residual.square() * preconditioner).sum(1, keepdim=True)  # (outputs, 1)
    for _ in range(ITERATIONS):
        gram_direction = direction @ gram
        curvature = (direction * gram_direction).sum(1, keepdim=True)
        step_size = squared_norm / curvature.clamp(min=1e-30)
        weight = weight.addcmul(step_size, direction)  # + step_size * direction
        residual = residual.addcmul(step_size, gram_direction, value=-1)  # - step_size * gram_direction

        previous_squared_norm = squared_norm
        squared_norm = (residual.square() * preconditioner).sum(1, keepdim=True)
        momentum = squared_norm / previous_squared_norm.clamp(min=1e-30)
        direction = residual * preconditioner + direction * momentum
    return weight


def prune_layer(layer: Any, sums: InputSums, block: tuple[int, int], sparsity: float) -> None:
    """Prune one linear layer in place."""
    original = matrix(layer)
    gram = sums.gram / sums.tokens
    if layer.bias is None:
        assign(layer, prune_weight(original, ranking.damp(gram), block, sparsity), None)
        return

    # The bias can make up for the inputs' mean, so the weight need only fit how they vary around it.
    mean = sums.total / sums.tokens
    covariance = gram.addr_(mean, mean, alpha=-1)
    weight = prune_weight(original, ranking.damp(covariance), block, sparsity)
    bias = layer.bias.data + (original - weight) @ mean
    assign(layer, weight, bias)


def prune(module: TaskModule, tokens: Inputs, block: tuple[int, int], sparsity: float, out: Path) -> None:
    """Prune the model in place, layer by layer, each on the inputs that the pruned ones before it give."""
    for sums_by_layer in by_block(module, tokens, out, changing=True):
        for layer, sums in sums_by_layer.items():
            prune_layer(layer, sums, block, sparsity)
