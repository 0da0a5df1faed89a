"""The checks on training."""

from typing import Any

import numpy as np

from workbench.lessons.checks import Hint, exercise, hint_for, on_each, random
from workbench.lessons.feedback import Answer, in_worker


@on_each(
    (random(3, 5), random(20, 5), random(20, 3), 0.1),
    (random(4, 4), random(4, 4).T, random(4, 4) + 1, 0.5),
    (random(2, 3), random(1, 3), random(1, 2), 0.03),
)
def step(answer: Answer, weight: np.ndarray, x: np.ndarray, wanted: np.ndarray, rate: float) -> Hint:
    """Return the new weight. The gradient has the weight's shape, which is outputs by inputs."""
    gradient = (x @ weight.T - wanted).T @ x / len(x)
    return hint_for(
        answer(weight, x, wanted, rate), weight - rate * gradient, "The gradient is error.T @ x / len(x).",
        (weight + rate * gradient, "That step goes uphill. The error is the student's output minus the teacher's."),
        (weight - rate * gradient * len(x), "Average over the tokens, by dividing by len(x)."),
        (weight - gradient, "Multiply the gradient by the rate, or the step is too long."),
        (weight - 2 * rate * gradient, "Calculus does give that factor of 2, but here it is part of the rate."),
        (gradient, "That is the gradient. Return the weight after a step against it."),
    )  # fmt: skip


@exercise
def straight_through(answer: Answer) -> Hint:
    """Return a tensor of the weight's shape. a.detach() has the value of a, and lets no gradient through."""
    weights = [3 * random(4, 5), np.array([0.0, 2.0, -0.2])]

    def values_and_slopes() -> list[tuple[Any, Any]] | None:
        import torch

        found = []
        for values in weights:
            weight = torch.tensor(values, requires_grad=True)
            result = written(weight, weight.round())
            if result is None:
                return None
            if result.requires_grad:
                result.sum().backward()
            found.append((result.detach().numpy(), 0 * values if weight.grad is None else weight.grad.numpy()))
        return found

    written = answer.written
    for weight, (value, slope) in zip(weights, Answer(in_worker(values_and_slopes))(), strict=True):
        ones = np.ones_like(weight)
        hint = hint_for(
            value, np.rint(weight), "Its value must be that of `rounded`, since the finished model will use those.",
            (weight, "That has the value of the unrounded weight, so training would never meet the rounding."),
            (2 * weight - np.rint(weight), "The difference has the wrong sign. Add rounded - weight."),
        ) or hint_for(
            slope, ones, "The value is right. Its gradient must reach the weight unchanged.",
            (0 * ones, "The value is right, but no gradient reaches the weight. Detach only the difference."),
        )  # fmt: skip
        if hint:
            return hint
    return None
