"""Trains a real model with its weights rounded, through a student's straight-through estimator."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from workbench.bench import Bench
from workbench.core import ExamplesFile
from workbench.core.progress import report
from workbench.lessons.feedback import SKIPPED, Verdict, made_with, reveal
from workbench.lessons.real_model import on_real_model, score
from workbench.pipeline.loading import Model

STEP_TOKENS = 384
RATE = 0.003
"""The most that a weight moves in one step, as a share of the distance between two lines of its grid."""


class Scores(NamedTuple):
    metric: str
    rounded: float
    trained: float


def train_rounded(
    bench: Bench,
    straight_through: Callable[..., Any],
    bits: int = 3,
    tokens: int = 30_000,
    *,
    needs: Verdict,
    guess: object = None,
) -> Verdict:
    """Return the model's score with its layers rounded to so many bits, before and after training on so many tokens."""
    if needs.right is None:
        return Verdict(SKIPPED)
    found = on_real_model(bench, "Training", partial(_train, straight_through, bits, tokens))
    if isinstance(found, Verdict):
        return found
    result = f"The {found.metric} is {found.rounded:.1f} after rounding, and {found.trained:.1f} after training."
    won_back = 100 * (found.trained - found.rounded) / max(100 - found.rounded, 1e-9)
    result += f" {reveal(guess, won_back, f'percent of the loss at {bits} bits came back')}"
    return made_with(needs, result)


def _train(estimator: Any, bits: int, tokens: int, model: Model, rows: ExamplesFile, original: Path) -> Scores:
    import torch
    from torch.nn.utils import parametrize

    from workbench.models import loading
    from workbench.models.structure import prunable
    from workbench.prune.distillation import loss_of

    largest = 2 ** (bits - 1) - 1

    class Rounding(torch.nn.Module):
        def __init__(self, weight: torch.Tensor) -> None:
            super().__init__()
            self.step = weight.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / largest

        def forward(self, weight: torch.Tensor) -> Any:
            return estimator(weight, (weight / self.step).round().clamp(-largest, largest) * self.step)

    teacher = loading.load(model.weights, model.task)
    student = loading.load(model.weights, model.task)
    groups = []
    for layer in prunable(student.model).values():
        weight = layer.weight.requires_grad_()
        rounding = Rounding(weight.detach())
        parametrize.register_parametrization(layer, "weight", rounding)
        groups.append({"params": [weight], "lr": RATE * float(rounding.step.mean())})
    with parametrize.cached():
        before = score(student, model, rows, original)

    steps = max(1, tokens // STEP_TOKENS)
    optimizer = torch.optim.Adam(groups, fused=True)
    slowing = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=1, end_factor=0, total_iters=steps)
    word_table = teacher.model.get_input_embeddings().weight
    batches = model.task.inputs.load(model.calibration.folder).made_up(STEP_TOKENS, word_table)
    for step, batch in zip(range(steps), batches, strict=False):
        loss = loss_of(student, batch, teacher.run(batch))
        if loss.requires_grad:  # a wrong estimator may let no gradient through
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        slowing.step()
        report(f"loss {loss.item():.3g}", step / steps)
    with parametrize.cached():
        return Scores(before.metric, before.figure, score(student, model, rows, original).figure)
