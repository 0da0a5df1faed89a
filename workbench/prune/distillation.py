"""Distillation: a smaller model, the student, is trained to give the outputs of the original, the teacher.

The teacher's outputs take the place of labels, so any text will do, and it is made up as the training goes.
"""

import math
import time
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from workbench.core import Training, report, track
from workbench.inputs import Batch, Inputs, Runner
from workbench.models.loading import TaskModule, tensors
from workbench.models.structure import prunable
from workbench.prune.hooks import fast_floats, flushing_denormals, mask_of

RATE = 0.0006
"""The most that a weight moves in one step, as a share of the typical size of the weights beside it."""
WARM_UP = 0.05
STEP_LENGTH = 1024
TEST_LENGTH = 2000
"""The total length of a step's rows, and of the rows that are kept back to test the result."""
MADE_UP_TESTS = 45
MOST_OUTPUTS = 10**7
"""The most numbers that wait in memory. A language model gives a whole vocabulary for each position."""
CURVE_POINTS = 20
Answered = tuple[Batch, np.ndarray]
"""A batch, and the outputs that the student should give."""


def loss_of(student: TaskModule, batch: Batch, wanted: np.ndarray) -> Tensor:
    """Return how far the student's outputs are from those wanted, on average over all but the padding."""
    inputs = tensors(batch)
    return student.task.scorer.distance(student(**inputs).float(), torch.from_numpy(wanted), mask_of(inputs).bool())


def learning_rate(progress: float, outputs: int) -> float:
    """Return the learning rate, which rises quickly and then falls to zero at the end.

    The more `outputs` a row has, the steadier the gradient is, and the larger a step can be.
    """
    return RATE * min(outputs, 256) ** 0.25 * max(0, min(progress / WARM_UP, 1 - progress))


def held_out(original: TaskModule, inputs: Inputs) -> list[Answered]:
    """Return the original's outputs on the examples and on text made up from them, as many as fit in memory.

    A few real rows are too noisy a test, and the original may know them by heart.
    """
    made_up = islice(inputs.made_up(128, original.model.get_input_embeddings().weight), MADE_UP_TESTS)
    batches = [*map(inputs.batch, inputs.by_length(128)), *made_up]
    found: list[Answered] = []
    for index in track(np.random.default_rng(0).permutation(len(batches)).tolist(), "asking the original"):
        if sum(wanted.size for _, wanted in found) < 2 * MOST_OUTPUTS:
            found.append((batches[index], original.run(batches[index])))
    return found


@torch.no_grad()
def mean_loss(student: TaskModule, test: list[Answered]) -> float:
    losses = [float(loss_of(student, *each)) for each in test]
    return float(np.average(losses, weights=[len(wanted) for _, wanted in test]))


def distill(student: TaskModule, teacher: Runner, inputs: Inputs, test: list[Answered], total: int) -> Training:
    """Train the student in place on made-up examples of this total length. `test` measures it before and after."""
    before = mean_loss(student, test)
    table = student.model.get_input_embeddings().weight
    fitting_in = math.ceil(MOST_OUTPUTS / max(wanted.size / _length(batch) for batch, wanted in test))
    step = min(STEP_LENGTH, fitting_in)
    start = time.perf_counter()
    steps = _answered(teacher, inputs.made_up(step, table.detach()), max(1, min(16, min(total, fitting_in) // step)))
    # The word table stays as it is: most words would be seen too seldom to learn from.
    # So do the steps after pooling, which sentence-transformers computes from its own copy.
    weights = [x for name, x in student.model.named_parameters() if x is not table and not name.startswith("pooling.")]
    with flushing_denormals():
        losses = list(_train(student, weights, steps, total, max(before, 1e-12)))
    curve = [(int(x[-1, 0]), x[:, 1].mean()) for x in np.array_split(np.array(losses), min(CURVE_POINTS, len(losses)))]
    seconds = time.perf_counter() - start
    after = mean_loss(student, test)
    return Training(tokens=losses[-1][0], seconds=seconds, before=before, after=after, curve=tuple(curve))


def _train(
    student: TaskModule, weights: list[torch.nn.Parameter], steps: Iterable[Answered], total: int, usual_loss: float
) -> Iterator[tuple[int, float]]:
    """Take one step of Adam for each batch. Yield the length seen so far, and the step's loss."""
    sizes = [max(float(x.square().mean().sqrt()), 1e-3 if x.ndim > 1 else 0.1) for x in weights]
    optimizer = torch.optim.Adam([{"params": [x.requires_grad_()]} for x in weights], betas=(0.9, 0.99), fused=True)
    pruned = [(x.weight, zeros) for x in prunable(student.model).values() if (zeros := x.weight == 0).any()]
    seen = 0
    recent = list[float]()
    for batch, wanted in steps:
        with fast_floats():
            loss = loss_of(student, batch, wanted)
        (loss / usual_loss * len(wanted) ** 0.5).backward()
        for weight, zeros in pruned:  # what was pruned stays zero
            if weight.grad is not None:
                weight.grad.masked_fill_(zeros, 0)
        torch.nn.utils.clip_grad_norm_(weights, 1, foreach=True)
        rate = learning_rate((seen + _length(batch) / 2) / max(total, _length(batch)), wanted[0].size)
        for group, size in zip(optimizer.param_groups, sizes, strict=True):
            group["lr"] = rate * size
        optimizer.step()
        optimizer.zero_grad()
        seen = seen + _length(batch)
        recent = [*recent[-39:], loss.item()]
        report(f"loss {np.mean(recent):.3g} after {seen:,} of {total:,} tokens", min(1, seen / total))
        yield seen, recent[-1]
        if seen >= total:
            return


def _answered(teacher: Runner, batches: Iterator[Batch], ahead: int) -> Iterator[Answered]:
    """Have the teacher answer some batches in a row, since it and the student slow each other when they alternate."""
    while True:
        yield from [(batch, teacher(batch)) for batch in list(islice(batches, ahead))]


def _length(batch: Batch) -> int:
    return next(iter(batch.values())).size
