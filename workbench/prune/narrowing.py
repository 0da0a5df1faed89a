"""Narrowing: the residual stream is carried in fewer dimensions, so every matrix in the model loses a side.

A direction of the stream is worth keeping if the states vary along it and the task's answer depends on it. With C the
second moment of the states and G that of the gradients, the best few are the leading singular vectors of
sqrt(G) sqrt(C). With G left out, this is principal component analysis, as in SliceGPT (Ashkboos et al. 2024).
The keys and the values of each attention head are narrowed in the same way.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.core import track
from workbench.inputs import Inputs
from workbench.models.heads import Bases, attentions
from workbench.models.loading import TaskModule, tensors
from workbench.models.stream import Stretch, rebase, stretches
from workbench.prune.hooks import fast_floats, flushing_denormals, mask_of, unpadded
from workbench.prune.statistics import importance
from workbench.prune.structured import BATCH_TOKENS

Moments = tuple[list[Tensor], list[Tensor]]
"""The second moments of states and gradients: for each stretch, and for each attention's keys and values."""
STEP = 32
"""Widths in multiples of this fill the integer kernels' tiles."""
ANY_DIRECTION = 0.3
"""Gradients tell only of small errors on the calibration text, so every direction also gets this much of a say."""


def directions(moments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return what each direction is worth, the most valuable first, with the rows that read them and the columns
    that give the state back. `moments` holds the second moments of the states and of the gradients."""
    states, gradients = moments.double()
    floor = torch.eye(len(states), dtype=torch.float64) / len(states)
    root = torch.linalg.cholesky(states + (1e-4 * states.trace() + 1e-30) * floor)
    metric = gradients + (ANY_DIRECTION * gradients.trace() + 1e-30) * floor
    worth, axes = (x.flip(-1) for x in torch.linalg.eigh(root.T @ metric @ root))
    return worth, torch.linalg.solve_triangular(root.T, axes, upper=True).T, root @ axes


def leading(reading: Tensor, writing: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return `encode` and `decode` for the first few directions, chosen so that `decode` keeps lengths."""
    decode, triangle = torch.linalg.qr(writing[:, :count])
    return triangle @ reading[:count], decode


def share_out(worths: list[Tensor], width: int) -> list[int]:
    """Return a width for each stretch of the stream. A direction also goes if it is worth less than those that most
    other stretches lose. So the late layers, which often need few directions, are as little as half as wide."""
    if len(worths) < 3 or width > max(map(len, worths)):
        return [min(width, len(each) + 1) for each in worths]
    bar = torch.stack([each[min(width, len(each)) - 1] for each in worths[1:]]).quantile(0.6)
    needed = [max(int((each > bar).sum()), width // 2) for each in worths]
    needed = [width, *(-(-count // STEP) * STEP for count in needed[1:])]
    return [min(count, width, len(each) + 1) for count, each in zip(needed, worths, strict=True)]


def mirror(size: int) -> Tensor:
    """Return the reflection that swaps the first axis with the direction of a constant vector."""
    identity = torch.eye(size, dtype=torch.float64)
    normal = identity[0] - size**-0.5
    return identity - 2 * torch.outer(normal, normal) / normal.square().sum()


def centred(moments: Tensor) -> Tensor:
    """Return the moments without the direction of a constant vector, which LayerNorm removes."""
    others = mirror(moments.shape[1])[1:]
    return others @ moments.double() @ others.T


def rotation(size: int, seed: int) -> Tensor:
    return torch.linalg.qr(torch.randn(size, size, generator=torch.Generator().manual_seed(seed)).double()).Q


def for_layer_norm(encode: Tensor, decode: Tensor) -> tuple[Tensor, Tensor]:
    """Return the bases with the stream's mean put back, which LayerNorm removes and so must still find."""
    one = torch.ones(1, 1)
    wide = mirror(len(decode) + 1)
    narrow = mirror(len(encode) + 1)
    return (narrow @ torch.block_diag(one, encode) @ wide).float(), (
        wide @ torch.block_diag(one, decode) @ narrow
    ).float()


def narrow(module: TaskModule, inputs: Inputs, sums: Moments, width: int) -> list[int]:
    """Narrow the model in place, and return the width of each stretch. `sums` is what `moments` returned for it."""
    ranked = [directions(centred(each)) for each in track(sums[0])]
    widths = share_out([worth for worth, _, _ in ranked], width)
    bases = [for_layer_norm(*leading(x, y, count - 1)) for (_, x, y), count in zip(ranked, widths, strict=True)]
    share = min(1, width / sums[0][0].shape[1]) ** 0.5  # heads are small already, so they lose less
    for attention, keys, values in zip(attentions(module.model), sums[1][0::2], sums[1][1::2], strict=True):
        size = min(keys.shape[-1], 8 * max(1, round(share * keys.shape[-1] / 8))) if share < 1 else keys.shape[-1]
        attention.rebase(_head_bases(keys, size), _head_bases(values, size))
    rebase(module.model, stretches_of(module, inputs), bases)
    return widths


def _head_bases(sums: Tensor, size: int) -> Bases:
    turn = rotation(size, 0)  # so that no channel is far larger than the rest
    best = (leading(*directions(each)[1:], size) for each in sums.unbind(1))
    return [(turn.T @ encode, decode @ turn) for encode, decode in best]


def spread_outliers(module: TaskModule, inputs: Inputs) -> None:
    """Turn the stream by random rotations, which change no output. Its largest directions are then spread over all
    the channels, so that INT8 meets no outliers."""
    found = stretches_of(module, inputs)
    turns = [rotation(stretch.width - 1, seed) for seed, stretch in enumerate(found)]
    rebase(module.model, found, [for_layer_norm(turn.T, turn) for turn in turns])


def stretches_of(module: TaskModule, inputs: Inputs) -> list[Stretch]:
    return stretches(module.model, lambda: module.run(inputs.shaped([inputs.lengths[0] + 2])))


def moments(module: TaskModule, inputs: Inputs) -> Moments:
    """Run the examples forwards and backwards, and return the moments that `narrow` needs."""
    found = stretches_of(module, inputs)
    seen = list[tuple[Tensor, Tensor]]()
    sums: Moments = [torch.zeros(2, stretch.width, stretch.width) for stretch in found], []

    def note(total: Tensor, _: Any, args: Any, *output: Tensor) -> None:
        seen.append((total, (output or args)[0].requires_grad_()))

    with ExitStack() as hooks, flushing_denormals():
        for stretch, total in zip(found, sums[0], strict=True):
            for layer in (*stretch.readers[:1], *stretch.branches, stretch.end):
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, total)))
        for attention in attentions(module.model):
            size = attention.owner.attention_head_size
            for layer in (attention.key, attention.value):
                total = torch.zeros(2, len(layer.weight) // size, size, size)
                sums[1].append(total)
                hooks.enter_context(layer.register_forward_hook(partial(note, total)))
        for group in track(inputs.by_length(2 * BATCH_TOKENS), "following the gradients"):
            seen.clear()
            batch = tensors(inputs.batch(group))
            mask = mask_of(batch)
            with fast_floats():
                output = module(**batch)
            signal = module.task.scorer.pruning_signal(output.float(), mask)
            for (total, x), slope in zip(seen, torch.autograd.grad(signal.sum(), [x for _, x in seen]), strict=True):
                _add(total, unpadded(x.detach(), mask).float(), unpadded(slope, mask).float())
    return sums


def _add(total: Tensor, states: Tensor, gradients: Tensor) -> None:
    """Add a batch's tokens to the moments, each weighted by how much it moves the answer."""
    of_heads = total.ndim == 4
    size = 1 if of_heads else states.std(1, keepdim=True) + 1e-12  # the stream counts as LayerNorm sees it
    weights = importance(gradients * size)[:, None].sqrt() + 1e-12
    rows = torch.stack([states / size * weights, gradients * size / weights])
    rows = rows.unflatten(2, (total.shape[1], -1)).transpose(1, 2) if of_heads else rows
    total += rows.mT @ rows
