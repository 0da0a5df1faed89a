"""Ranks every head and neuron and measures what losing them costs. It needs no labels.

It runs once for a model and its calibration text, and serves every sparsity.
"""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from workbench.core import Fault, Finding, report, track
from workbench.models.loading import TaskModule, tensors
from workbench.models.structure import Sublayer, block_linears, find_sublayers, matrix
from workbench.prune import ranking
from workbench.prune.budget import RankedSublayer, Ranking
from workbench.prune.hooks import mask_of, unpadded, watching
from workbench.prune.structured import BATCH_TOKENS, save_goal
from workbench.tasks import Inputs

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
        self.gram, self.metric = torch.zeros(columns, columns), torch.zeros(width, width)
        self.total, self.mass = torch.zeros(columns), 1e-30

    def add(self, units: Tensor, gradients: Tensor, weights: Tensor) -> None:
        weighted = units * weights[:, None]
        half = units.shape[1] // 2  # the matrix is symmetric, so its lower left quarter is filled in later
        self.gram[:half].addmm_(weighted[:, :half].T, units)
        self.gram[half:, half:].addmm_(weighted[:, half:].T, units[:, half:])
        self.metric.addmm_(gradients.T, gradients)
        self.total += weighted.sum(0)
        self.mass += float(weights.sum())

    def finish(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the centred Gram matrix, the mean (which the bias carries), and a root of the output metric."""
        half, mean = len(self.gram) // 2, self.total / self.mass
        self.gram[half:, :half] = self.gram[:half, half:].T
        gram = self.gram.div_(self.mass).addr_(mean, mean, alpha=-1)
        return ranking.damp(gram), mean, torch.linalg.cholesky(ranking.damp(self.metric)).T


def gather(module: TaskModule, tokens: Inputs, out: Path) -> Ranking:
    """Return every sub-layer's ranking, and write to `out` the original's states that refitting aims at."""
    torch.set_flush_denormal(True)  # a sure answer has vanishing gradients, on which the processor crawls
    try:
        return _gather(out, module, tokens)
    finally:
        torch.set_flush_denormal(False)


def _gather(out: Path, module: TaskModule, tokens: Inputs) -> Ranking:
    sublayers = find_sublayers(module.model)
    if not sublayers:
        message = f"No heads or neurons could be identified safely in a {type(module.model).__name__}."
        raise Fault("unsupported-op", message, 'Use prune="magnitude", or quantize without pruning.')
    moments = {sublayer.name: Moments(sublayer) for sublayer in sublayers}
    groups = tokens.by_length(BATCH_TOKENS)
    held_out = range(min(1, len(groups) - 1), len(groups), max(4, len(groups) // HELD_OUT_BATCHES))
    first_token_only, calls_per_pass = dict.fromkeys(moments, True), {}
    for index, group in enumerate(track(groups, "following the gradients")):
        batch = tensors(tokens.batch(group))
        mask = mask_of(batch)
        for position, (name, calls) in enumerate(_observe(module, sublayers, batch).items()):
            units, gradients, streams = (torch.cat([unpadded(call[i], mask) for call in calls]) for i in range(3))
            weights, calls_per_pass[name] = importance(gradients), len(calls)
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
        order = ranking.rank(gram, metric @ matrix(sublayer.out_proj), sublayer.size)
        files = [out / f"held-{position}-{index}.pt" for index in held_out]
        described.append(
            RankedSublayer(
                name=sublayer.name,
                kind=sublayer.kind,
                size=sublayer.size,
                width=len(metric),
                weights=sublayer.weights,
                calls=calls_per_pass[sublayer.name],
                first_token_only=first_token_only[sublayer.name],
                order=order,
                losses=_losses(sublayer, order, gram, mean, metric, files),
            )
        )
    weights_in_blocks = sum(layer.weight.numel() for layer in block_linears(module.model))
    findings = []
    if not any(sublayer.kind == "heads" for sublayer in sublayers):
        message = f"The heads of this {module.model.config.model_type} model cannot be identified safely, "
        message += "so its attention was left whole and only feed-forward neurons were removed."
        findings.append(Finding.info("partly-pruned", message))
    return Ranking(sublayers=described, weights=weights_in_blocks, findings=tuple(findings))


def _observe(
    module: TaskModule, sublayers: list[Sublayer], batch: dict[str, Tensor]
) -> dict[str, list[tuple[Tensor, ...]]]:
    """Return, for each call of each sub-layer, its units, the task's gradient at its output, and the stream."""
    start = sublayers[0].out_proj.register_forward_hook(lambda _, __, output: output.requires_grad_())
    with start, watching(sublayers) as seen:
        signal = module.task.pruning_signal(module(**batch), mask_of(batch))
    gradients = iter(torch.autograd.grad(signal.sum(), [call.output for calls in seen.values() for call in calls]))
    return {
        name: [(call.units.detach(), next(gradients), (call.stream + call.output).detach()) for call in calls]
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
    return [(count, float(curve[count * sublayer.size])) for count in (*range(0, len(order), step), len(order))]
