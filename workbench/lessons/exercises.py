"""Checks the students' answers. Each check is true for a right answer, and its docstring is the hint."""

import inspect
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core import Layer, StageFailed, WorkbenchError
from workbench.lessons.experiments import relative_error, round_trip
from workbench.lessons.feedback import Verdict, in_worker
from workbench.pipeline.diagnosis import diagnose
from workbench.workspace import Run

CHECKS: dict[str, Callable[..., Any]] = {}


class Unanswered(Exception):
    pass


@dataclass
class Answer:
    """Calling it gives the student's value, or calls their function on copies."""

    written: Any

    def __call__(self, *inputs: Any) -> Any:
        copies = [x.copy() if isinstance(x, np.ndarray) else x for x in inputs]
        if (result := self.written(*copies) if callable(self.written) else self.written) is None:
            raise Unanswered
        return result


def check(name: str, answer: Any, *context: Any) -> Verdict:
    """Return the verdict on an answer. It is None, or a function that returns None, until the student writes it."""
    if name not in CHECKS:
        raise WorkbenchError(f"There is no exercise {name!r}. They are {', '.join(CHECKS)}.")
    hint = " ".join(str(inspect.getdoc(CHECKS[name])).split())
    try:
        right = bool(CHECKS[name](Answer(answer), *context))
    except Unanswered:
        return Verdict("Not answered yet. Replace None above, and run the cell again.")
    except Exception as error:
        problem = str(error) if isinstance(error, StageFailed) else f"{type(error).__name__}: {error}"
        return Verdict(f"Your answer led to {problem.strip()[:200]}\nHint: {hint}", False)
    return Verdict("Right." if right else f"Not yet. Hint: {hint}", right)


def _exercise(function: Callable[..., Any]) -> Callable[..., Any]:
    CHECKS[function.__name__] = function
    return function


def _random(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).normal(size=shape)


@_exercise
def grid(answer: Any) -> Any:
    """The range is 4 wide and has 255 steps. The zero point is the whole number of steps from -1 up to 0."""
    scale, zero = answer()
    return np.isclose(scale, 4 / 255, rtol=2e-3) and zero == 64


@_exercise
def quantizer(answer: Any) -> Any:
    """The largest integer is 2 ** (bits - 1) - 1, and stands for the largest absolute value. Round to nearest."""
    for bits, values in ((8, _random(99)), (4, _random(50) - 2), (3, _random(70) + 1)):
        (integers, scale), step = answer(values, bits), np.abs(values).max() / (2 ** (bits - 1) - 1)
        if not (np.isclose(scale, step) and np.allclose(integers, np.rint(values / step))):
            return False
    return True


@_exercise
def settings(answer: Any, weight: np.ndarray) -> Any:
    """Four bits leave half a bit for scales. Spend it on groups."""
    ours, cost = round_trip(weight, **answer())
    per_channel = round_trip(weight, 4, 1, True, True)[0]
    return cost <= 4.5 and relative_error(ours, weight) < 0.8 * relative_error(per_channel, weight)


@_exercise
def operator(answer: Any, dynamic: Run, static: Run) -> Any:
    """It is in dynamic.operators and not in static.operators, and it has three outputs in Netron."""
    only = {name.casefold() for name in dynamic.operators.keys() - static.operators.keys()}
    return (name := answer().strip().casefold()) in only and "quantize" in name


@_exercise
def latency(answer: Any) -> Any:
    """Leave out the first few calls, and use a statistic that neither one slow call nor one fast call can move."""
    times = np.concatenate([[90, 40, 20], 10 + _random(60), [300]])
    return abs(answer(times) - 10) < 0.6 and abs(answer(2 * times) - 20) < 1.2


@_exercise
def culprit(answer: Any, layers: list[Layer]) -> Any:
    """Give the whole name of the layer whose error is largest when it alone is quantized."""
    return answer().strip() == max(layers, key=lambda layer: layer.error).name


@_exercise
def smoothing(answer: Any) -> Any:
    """Divide x's columns by the factors. To leave x @ weight.T as it was, the weight's columns must grow alike."""
    x, weight, factors = _random(5, 8), _random(3, 8), 1 + np.abs(_random(8))
    smooth, heavy = answer(x, weight, factors)
    return np.allclose(smooth, x / factors) and np.allclose(smooth @ heavy.T, x @ weight.T)


@_exercise
def magnitude(answer: Any) -> Any:
    """np.quantile of the absolute values gives the threshold. The weights above it keep their value and their sign."""
    weight = _random(10, 20)
    order = np.abs(weight).ravel().argsort().argsort().reshape(weight.shape)
    return all(np.sum(answer(weight, share) != weight * (order >= share * 200)) <= 1 for share in (0.3, 0.9))


@_exercise
def refit(answer: Any) -> Any:
    """np.linalg.lstsq(a, b) gives first the solution of a @ solution = b. Here b is the whole layer's output."""
    x, weight, kept = _random(40, 6) @ _random(6, 6), _random(3, 6), np.array([0, 2, 5])
    missed = x @ weight.T - x[:, kept] @ answer(x, weight, kept).T
    return np.allclose(x[:, kept].T @ missed, 0, atol=1e-3)  # at the best fit, no kept input explains what is left


@_exercise
def softmax(answer: Any) -> Any:
    """Do what XSoftmax.forward does, with no call to apply: fill the masked scores with -1e9, then take the softmax."""

    def right() -> bool | None:
        import torch

        scores, mask = torch.linspace(-1, 2, 10).view(2, 5) ** 2, torch.arange(5) < 3
        if written(scores, mask) is None:
            return None
        torch.jit.save(traced := torch.jit.trace(lambda a, b: written(a, b), (scores, mask)), io.BytesIO())
        expected = torch.nn.functional.pad(scores[:, :3].softmax(-1), (0, 2))
        return torch.allclose(traced(scores, mask), expected, atol=1e-6)

    written = answer.written
    if (outcome := in_worker(right)) is None:
        raise Unanswered
    return outcome


@_exercise
def mystery(answer: Any, path: Path) -> Any:
    """Give the file to wb.diagnose, and read the finding's code."""
    return answer().strip().casefold() == diagnose(path)[0].code


@_exercise
def promise(answer: Any, run: Run) -> Any:
    """The drop is only the middle of what the data allows. Look at the worse end of best.quality.interval."""
    return run.quality and abs(answer() - run.quality.interval[1]) < 0.051


@_exercise
def rows(answer: Any) -> Any:
    """An interval's width goes with one over the square root of the rows."""
    return answer() == 16
