"""Cuts sub-layer by sub-layer, and refits each output projection so that the residual stream matches the original's.

Matching the original's stream, and not just the sub-layer's own output, lets each projection also make up for
what was lost before it. Hidden states wait on disk between blocks, so memory holds one batch at a time.
"""

from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from workbench.core import report
from workbench.inputs import Inputs
from workbench.models.loading import TaskModule, tensors
from workbench.models.pruned import Kept
from workbench.models.structure import Sublayer, assign, find_blocks, matrix
from workbench.prune import ranking
from workbench.prune.hooks import mask_of, output_of, skipping, sublayers_of, unpadded, watching

BATCH_TOKENS = 384


class Fit:
    """The weighted least-squares problem of one output projection. A column of ones stands for the bias."""

    def __init__(self, columns: int, width: int) -> None:
        self.gram = torch.zeros(columns + 1, columns + 1)
        self.cross = torch.zeros(columns + 1, width)

    def add(self, units: torch.Tensor, errors: torch.Tensor, weights: torch.Tensor, bias: bool) -> None:
        units = torch.nn.functional.pad(units, (0, 1), value=float(bias))
        weighted = (units * weights[:, None]).T
        self.gram.addmm_(weighted, units)
        self.cross.addmm_(weighted, errors)

    def apply(self, out_proj: Any) -> None:
        change = ranking.refit(self.gram, self.cross)
        weight = matrix(out_proj) + change[:, :-1] if change.shape[1] > 1 else matrix(out_proj)
        assign(out_proj, weight, None if out_proj.bias is None else out_proj.bias.data + change[:, -1])


def save_goal(folder: Path, position: int, index: int, stream: torch.Tensor, weights: torch.Tensor) -> None:
    """Write the original's stream after one sub-layer for one batch, in half precision, with each token's weight."""
    peak = stream.abs().max().clamp(min=1e-12)
    torch.save(((stream / peak).half(), peak, weights), folder / f"goal-{position}-{index}.pt")


def _load_goal(folder: Path, position: int, index: int) -> tuple[torch.Tensor, torch.Tensor]:
    stream, peak, weights = torch.load(folder / f"goal-{position}-{index}.pt", weights_only=True)
    return stream.float() * peak, weights


def cut_and_refit(module: TaskModule, tokens: Inputs, kept: Kept, goals: Path, scratch: Path, shared: bool) -> None:
    """Prune the model in place. `goals` holds the original's states, and `shared` says that layers run repeatedly."""
    batches = [tensors(tokens.batch(group)) for group in tokens.by_length(BATCH_TOKENS)]
    sublayers, _ = sublayers_of(module, tokens)
    if shared:
        return _refit_shared(module, batches, sublayers, kept, goals)

    blocks = list(find_blocks(module.model).values())
    chained = len(blocks) == getattr(module.model.config, "num_hidden_layers", 0)  # so a pass can start halfway
    done: list[Any] = []
    states = [scratch / f"state-{index}.pt" for index in range(len(batches))]
    for block, members in groupby(enumerate(sublayers), lambda member: member[1].block):
        for position, sublayer in members:
            report(f"layer {blocks.index(block) + 1} of {len(blocks)}", position / len(sublayers))
            sublayer.cut(kept[sublayer.name])
            fit = Fit(len(kept[sublayer.name]) * sublayer.size, len(matrix(sublayer.out_proj)))
            for index, batch in enumerate(batches):
                with skipping(done, states[index]), watching([sublayer], stop=True) as seen:
                    module(**batch)
                (call,) = seen[sublayer.name]
                mask = mask_of(batch)
                goal, weights = _load_goal(goals, position, index)
                units = unpadded(sublayer.by_text(call.units, len(mask)), mask)[:, : len(fit.gram) - 1]
                errors = goal - unpadded(sublayer.by_text(call.stream + call.output, len(mask)), mask)
                fit.add(units, errors, weights, sublayer.out_proj.bias is not None)
            fit.apply(sublayer.out_proj)
        if chained and block is not blocks[-1]:
            for index, batch in enumerate(batches):
                with skipping(done, states[index]):
                    torch.save(output_of(block, module, batch), states[index])
            done = blocks[: blocks.index(block) + 1]


def _refit_shared(module: TaskModule, batches: list[Any], sublayers: list[Sublayer], kept: Kept, goals: Path) -> None:
    """Cut and refit shared layers. They have no one place in the stream, so each is fitted to its own outputs."""
    fits = {s.name: Fit(len(kept[s.name]) * s.size, len(matrix(s.out_proj))) for s in sublayers}
    for index, batch in enumerate(batches):
        report("shared layers", index / len(batches))
        with watching(sublayers) as seen:
            module(**batch)
        for position, sublayer in enumerate(sublayers):
            mask = mask_of(batch)
            units = torch.cat([unpadded(sublayer.by_text(call.units, len(mask)), mask) for call in seen[sublayer.name]])
            columns = sublayer.columns(kept[sublayer.name])
            errors = units.index_fill(1, columns, 0) @ matrix(sublayer.out_proj).T
            _, weights = _load_goal(goals, position, index)
            fits[sublayer.name].add(units[:, columns], errors, weights, sublayer.out_proj.bias is not None)
    for sublayer in sublayers:
        sublayer.cut(kept[sublayer.name])
        fits[sublayer.name].apply(sublayer.out_proj)
