"""Ranks every head and neuron and measures what losing them costs. It needs no labels.

It runs once for a model and its calibration text, and serves every sparsity.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.core import Fault, Finding, report, track
from workbench.inputs import Inputs
from workbench.models.loading import TaskModule, tensors
from workbench.models.structure import LINEAR, Sublayer, block_linears, matrix
from workbench.prune import ranking
from workbench.prune.budget import RankedSublayer, Ranking
from workbench.prune.hooks import flushing_denormals, mask_of, sublayers_of, unpadded, watching
from workbench.prune.structured import BATCH_TOKENS, save_goal

HELD_OUT_BATCHES = 16
"""A quarter of the text, up to about this many batches, is kept back to measure losses on."""
NEURON_STEP = 32
"""Widths in multiples of this fill the integer kernels' tiles."""
FLOOR = 0.3
COMPOUNDING = 1.3
"""One large error does more harm than several small ones of the same total."""


def importance(gradients: Tensor) -> Tensor:
    """Return each token's weight: its gradient's plain norm plus a floor, so borderline texts are not overfitted."""
    size = gradients.norm(dim=-1)
    return size + FLOOR * size.mean()


class Moments:
    """Running sums for one sub-layer, of a size that does not depend on the number of tokens."""

    def __init__(self, sublayer: Sublayer) -> None:
        width, columns = matrix(sublayer.out_proj).shape
        self.gram = torch.zeros(columns, columns)
        self.metric = torch.zeros(width, width)
        self.total = torch.zeros(columns)
        self.mass = 1e-30
        self.has_bias = sublayer.out_proj.bias is not None

    def add(self, units: Tensor, gradients: Tensor, weights: Tensor) -> None:
        weighted = units * weights[:, None]
        half = units.shape[1] // 2  # the matrix is symmetric, so its lower left quarter is filled in later
        self.gram[:half].addmm_(weighted[:, :half].T, units)
        self.gram[half:, half:].addmm_(weighted[:, half:].T, units[:, half:])
        self.metric.addmm_(gradients.T, gradients)
        self.total += weighted.sum(0)
        self.mass += float(weights.sum())

    def finish(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the centred Gram matrix, the mean (if a bias can carry it), and a root of the output metric."""
        half = len(self.gram) // 2
        mean = self.total / self.mass * self.has_bias
        self.gram[half:, :half] = self.gram[:half, half:].T
        gram = self.gram.div_(self.mass).addr_(mean, mean, alpha=-1)
        return ranking.damp(gram), mean, torch.linalg.cholesky(ranking.damp(self.metric)).T


def gather(module: TaskModule, tokens: Inputs, out: Path) -> Ranking:
    """Return every sub-layer's ranking, and write to `out` the original's states that refitting aims at."""
    with flushing_denormals():
        return _gather(out, module, tokens)


def _gather(out: Path, module: TaskModule, tokens: Inputs) -> Ranking:
    sublayers, reasons = sublayers_of(module, tokens)
    left_out = _left_out(module.model, sublayers, reasons)
    if not sublayers:
        message = f"No heads or neurons could be identified safely in a {type(module.model).__name__}. {left_out}"
        raise Fault("unsupported-op", message.strip(), 'Use prune="magnitude", or quantize without pruning.')
    moments = {sublayer.name: Moments(sublayer) for sublayer in sublayers}
    groups = tokens.by_length(BATCH_TOKENS)
    held_out = range(min(1, len(groups) - 1), len(groups), max(4, len(groups) // HELD_OUT_BATCHES))
    first_token_only = dict.fromkeys(moments, True)
    calls_per_pass = {}
    for index, group in enumerate(track(groups, "following the gradients")):
        batch = tensors(tokens.batch(group))
        mask = mask_of(batch)
        for position, (name, calls) in enumerate(_observe(module, sublayers, batch).items()):
            units, gradients, streams = (torch.cat([unpadded(call[i], mask) for call in calls]) for i in range(3))
            weights = importance(gradients)
            calls_per_pass[name] = len(calls)
            first_token_only[name] &= not any(call[1][:, 1:].any() for call in calls)
            save_goal(out, position, index, streams, weights)
            if index not in held_out or len(groups) == 1:
                moments[name].add(units, gradients, weights)
            if index in held_out:
                torch.save((units, gradients.norm(dim=-1)), out / f"held-{position}-{index}.pt")

    described = []
    for position, sublayer in enumerate(sublayers):
        report(f"ranking sub-layer {position + 1} of {len(sublayers)}", position / len(sublayers))
        gram, mean, metric = moments.pop(sublayer.name).finish()
        order = _order(sublayer, gram, metric @ matrix(sublayer.out_proj))
        losses = _losses(sublayer, order, gram, mean, metric, [out / f"held-{position}-{i}.pt" for i in held_out])
        described.append(
            RankedSublayer(
                name=sublayer.name,
                kind=sublayer.kind,
                size=sublayer.size,
                width=len(metric),
                weights=sublayer.weights(order),
                calls=calls_per_pass[sublayer.name],
                first_token_only=first_token_only[sublayer.name],
                order=order,
                losses=losses,
                grouped={n: sublayer.weights(order[:n]) for n, _ in losses if sublayer.groups < sublayer.units},
                gated=sublayer.kind == "neurons" and sublayer.weights([0]) == 3 * len(metric),
            )
        )
    weights_in_blocks = sum(layer.weight.numel() for layer in block_linears(module.model))
    findings = (Finding.info("partly-pruned", left_out),) if left_out else ()
    return Ranking(sublayers=described, weights=weights_in_blocks, findings=findings)


def _left_out(model: Any, sublayers: list[Sublayer], reasons: dict[Any, str]) -> str:
    """Say which of the blocks' weights cannot be pruned, why, and what share of the model's bytes they are."""
    pruned = {layer for sublayer in sublayers for layer in sublayer.linears}
    names: dict[str, dict[str, None]] = {}
    sizes: Counter[str] = Counter()
    for name, layer in model.named_modules():
        _, *inside = re.split(r"\.\d+(?:\.|$)", name, maxsplit=1)  # a block's path has its number in it
        if inside and layer not in pruned and (size := sum(x.nbytes for x in layer.parameters(False) if x.ndim > 1)):
            reason = reasons.get(layer, "no separate heads or neurons were found there")
            reason = reason if isinstance(layer, LINEAR) else "those weights are not in linear layers"
            names.setdefault(reason, {})[inside[0] or type(layer).__name__] = None
            sizes[reason] += size
    total = sum(x.nbytes for x in model.parameters())
    return " ".join(
        f"Pruning left {size / total:.1%} of the model's bytes whole, in {', '.join(names[reason])}, because {reason}."
        for reason, size in sizes.items()
    )


def _order(sublayer: Sublayer, gram: Tensor, weight: Tensor) -> list[int]:
    """Rank the units. Heads that share keys go a group at a time, or one from each group if that is a smaller step."""
    order = ranking.rank(gram, weight, sublayer.size)
    share = sublayer.units // sublayer.groups
    if share == 1:
        return order
    groups = [[x for x in order if x // share == group] for group in ranking.rank(gram, weight, sublayer.size * share)]
    return [head for step in (groups if share <= len(groups) else zip(*groups, strict=True)) for head in step]


def _observe(
    module: TaskModule, sublayers: list[Sublayer], batch: dict[str, Tensor]
) -> dict[str, list[tuple[Tensor, ...]]]:
    """Return, for each call of each sub-layer, its units, the task's gradient at its output, and the stream."""
    with ExitStack() as hooks:
        for sublayer in sublayers:  # in a parallel block, the second sub-layer does not depend on the first
            hooks.enter_context(sublayer.out_proj.register_forward_hook(lambda _, __, output: output.requires_grad_()))
        seen = hooks.enter_context(watching(sublayers))
        signal = module.task.scorer.pruning_signal(module(**batch), mask_of(batch))
    gradients = iter(torch.autograd.grad(signal.sum(), [call.output for calls in seen.values() for call in calls]))
    by_text = {sublayer.name: sublayer.by_text for sublayer in sublayers}
    texts = len(mask_of(batch))
    return {
        name: [
            tuple(by_text[name](x.detach(), texts) for x in (call.units, next(gradients), call.stream + call.output))
            for call in calls
        ]
        for name, calls in seen.items()
    }


def _losses(
    sublayer: Sublayer, order: list[int], gram: Tensor, mean: Tensor, metric: Tensor, files: list[Path]
) -> list[tuple[int, float]]:
    """Return pairs of units kept and squared change of the task's signal, on texts that the ranking did not see."""
    columns = sublayer.columns(order)

    def samples() -> Iterator[Tensor]:
        for file in files:
            units, size = torch.load(file, weights_only=True)
            file.unlink()
            yield (units - mean)[:, columns] * size[:, None]

    # Gradients tell only of small errors. Large ones hurt in any direction, so all directions get half the say.
    blend = metric.T @ metric
    blend = blend / blend.trace() + torch.eye(len(blend)) / len(blend)
    weight = torch.linalg.cholesky(blend).T @ matrix(sublayer.out_proj)[:, columns]
    curve = ranking.losses(gram[columns][:, columns], weight, samples()) ** COMPOUNDING
    step = 1 if sublayer.kind == "heads" else min(NEURON_STEP, max(1, len(order) // 16))
    groups = {count: sublayer.groups_of(order[:count]) for count in (*range(0, len(order), step), len(order))}
    return [(count, float(curve[count * sublayer.size])) for count, x in groups.items() if len(set(x)) == len(x)]
