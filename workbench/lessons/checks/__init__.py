"""What the checks of the exercises share. The modules beside this one hold the checks, by topic.

A check returns None for a right answer, and otherwise a hint that fits the mistake. Its docstring is the hint for an
answer that raises an error. A function is judged by what it does on several inputs, and never by how it is written.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from workbench.lessons.feedback import Answer

Hint = str | None
CHECKS: dict[str, Callable[..., Hint]] = {}


def exercise(function: Callable[..., Hint]) -> Callable[..., Hint]:
    CHECKS[function.__name__] = function
    return function


def on_each(*cases: tuple[Any, ...]) -> Callable[[Callable[..., Hint]], Callable[..., Hint]]:
    """Make a check of one case into an exercise that tries all of these, and gives the first hint."""

    def declare(check_one: Callable[..., Hint]) -> Callable[..., Hint]:
        @wraps(check_one)
        def check_all(answer: Answer) -> Hint:
            hints = (check_one(answer, *case) for case in cases)
            return next(filter(None, hints), None)

        return exercise(check_all)

    return declare


def random(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).normal(size=shape)


def same(given: Any, expected: Any) -> bool:
    return np.shape(given) == np.shape(expected) and np.allclose(given, expected, rtol=2e-3, atol=1e-6)


def hint_for(given: Any, right: Any, otherwise: str, *mistakes: tuple[Any, str]) -> Hint:
    """Return None if `given` is right, or the hint of the known mistake that gives it, or else `otherwise`."""
    if same(given, right):
        return None
    if np.shape(given) != np.shape(right):
        otherwise = f"Your result has the shape {np.shape(given)}, and should have {np.shape(right)}. {otherwise}"
    return next((hint for wrong, hint in mistakes if same(given, wrong)), otherwise)


def name_in(answer: str) -> str:
    """Return a typed name without its case, and without the spaces, brackets or quotes around it."""
    return answer.strip(" []'\"`").casefold()
