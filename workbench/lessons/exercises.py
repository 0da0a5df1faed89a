"""Checks the students' answers.

Each check returns None for a right answer, and otherwise a hint that fits the mistake. Its docstring is the hint for
an answer that raises an error.
"""

import inspect
import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core import Layer, StageFailed, WorkbenchError
from workbench.lessons import experiments
from workbench.lessons.experiments import relative_error, round_trip
from workbench.lessons.feedback import NOT_ANSWERED, Answer, Unanswered, Verdict, in_worker
from workbench.pipeline.diagnosis import diagnose
from workbench.workspace import Run

Hint = str | None
CHECKS: dict[str, Callable[..., Hint]] = {}


def check(name: str, answer: Any, *context: Any) -> Verdict:
    """Return the verdict on an answer. It is None, or a function that returns None, until the student writes it."""
    if name not in CHECKS:
        raise WorkbenchError(f"There is no exercise {name!r}. They are {', '.join(CHECKS)}.")
    try:
        hint = CHECKS[name](Answer(answer), *context)
    except Unanswered:
        return NOT_ANSWERED
    except Exception as error:
        problem = str(error) if isinstance(error, StageFailed) else f"{type(error).__name__}: {error}"
        return Verdict(f"Your answer led to {problem.strip()[:200]}\nHint: {inspect.getdoc(CHECKS[name])}", False)
    return Verdict(f"Not yet. Hint: {hint}" if hint else "Right.", not hint)


def _exercise(function: Callable[..., Hint]) -> Callable[..., Hint]:
    CHECKS[function.__name__] = function
    return function


def _random(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).normal(size=shape)


def _same(given: Any, expected: Any) -> bool:
    return np.shape(given) == np.shape(expected) and np.allclose(given, expected, rtol=2e-3, atol=1e-6)


def _hint(given: Any, right: Any, otherwise: str, *mistakes: tuple[Any, str]) -> Hint:
    """Return None if `given` is right, or the hint of the known mistake that gives it, or else `otherwise`."""
    if _same(given, right):
        return None
    if np.shape(given) != np.shape(right):
        otherwise = f"Your result has the shape {np.shape(given)}, and should have {np.shape(right)}. {otherwise}"
    return next((hint for wrong, hint in mistakes if _same(given, wrong)), otherwise)


@_exercise
def grid(answer: Answer) -> Hint:
    """Give two numbers, as (scale, zero_point)."""
    scale, zero = answer()
    return _hint(
        scale, 4 / 255, "The scale is the width of the range, divided by the number of steps.",
        (4 / 256, "256 integers have only 255 steps between them."),
        (3 / 255, "The range starts at -1 and not at 0, so it is 4 wide."),
        (255 / 4, "That is upside down. The scale is the size of one step."),
    ) or _hint(
        zero, 64, "The scale is right. For the zero point, count the steps from -1 up to 0.",
        (63.75, "The zero point is one of the integers, so round it."),
        (63, "Round to the nearest integer, and not down."),
        (-64, "The integer 0 stands for -1, so the zero point lies above it."),
    )  # fmt: skip


@_exercise
def quantizer(answer: Answer) -> Hint:
    """Return two things: an array of integers, and one number for the scale."""
    for bits, values in ((8, _random(99)), (4, _random(50) - 2), (3, _random(70) + 1)):
        integers, scale = answer(values, bits)
        top = 2 ** (bits - 1) - 1
        peak = np.abs(values).max()
        steps = values / (peak / top)
        hint = _hint(
            scale,
            peak / top,
            "The largest absolute value should become the largest integer, 2 ** (bits - 1) - 1.",
            (values.max() / top, "The value that is furthest from zero can be negative. Use np.abs."),
            (peak / (top + 1), "The largest integer is one less than 2 ** (bits - 1)."),
            (peak / (2**bits - 1), "Half of the integers are negative, so the largest is 2 ** (bits - 1) - 1."),
            (peak / 127, "That suits 8 bits only. Work out the largest integer from `bits`."),
            (top / peak, "The scale is upside down. It is the size of one step."),
        ) or _hint(
            integers,
            np.rint(steps),
            "The scale is right. Divide the values by it, and round.",
            (steps, "Those are not whole numbers yet. Round them with np.round."),
            (np.trunc(steps), "Converting to int cuts the fraction off. Round to the nearest integer first."),
            (np.floor(steps), "Rounding down moves every value the same way. Round to the nearest integer."),
            (np.rint(steps) * peak / top, "Return the integers themselves, before they are multiplied by the scale."),
        )
        if hint:
            return hint
    return None


@_exercise
def settings(answer: Answer, weight: np.ndarray) -> Hint:
    """Give a dict whose keys are among bits, clip, symmetric, per_channel and group."""
    ours, cost = round_trip(weight, **answer())
    error = relative_error(ours, weight)
    allowed = 0.8 * relative_error(round_trip(weight, 4, 1, True, True)[0], weight)
    if cost > 4.5:
        return f"That takes {cost:.2f} bits a weight. Use fewer bits, or larger groups, which need fewer scales."
    too_large = f"The error is {error:.1f}%, and must be below {allowed:.1f}%. Spend the bits that are left on groups."
    return too_large if error >= allowed else None


@_exercise
def operator(answer: Answer, dynamic: Run, static: Run) -> Hint:
    """Give the operator's name in quotes."""
    name = answer().strip().casefold()
    ours, others = ({*map(str.casefold, x.operators)} for x in (dynamic, static))
    if name not in ours:
        return "The dynamic graph has no operator of that name. Print dynamic.operators to see them all."
    if name in others:
        return "The static graph has that operator too. Look for one that only the dynamic graph needs."
    return None if name == "reducemax" else "That one is not it. Which operator finds each token's largest value?"


@_exercise
def latency(answer: Answer) -> Hint:
    """Return one number."""
    times = np.concatenate([[90, 40, 20], 10 + _random(60), [300]])
    given = answer(times)
    if abs(given - 10) < 0.6:
        return None if abs(answer(2 * times) - 20) < 1.2 else "Work the figure out from the times that you are given."
    if given < 10:
        return "That is the luck of the fastest calls. A user waits for a typical one."
    return "A few slow calls pull your figure up. Use a statistic that ignores how slow the slowest are."


@_exercise
def culprit(answer: Answer, layers: list[Layer]) -> Hint:
    """Give the layer's name in quotes."""
    name = answer().strip()
    errors = {layer.name: layer.error for layer in layers}
    if name not in errors:
        return "No layer has that name. Copy the whole name, with all its dots."
    if errors[name] < max(errors.values()):
        return f"Quantizing that layer moves the output by {errors[name]:.2f}%. Another does more harm."
    return None


@_exercise
def smoothing(answer: Answer) -> Hint:
    """Return two arrays, x and the weight. In both, a channel is a column, so they broadcast with the factors."""
    x = _random(5, 8)
    weight = _random(3, 8)
    factors = 1 + np.abs(_random(8))
    smooth, heavy = answer(x, weight, factors)
    return _hint(
        smooth, x / factors, "Divide each column of x by its factor.",
        (x * factors, "That makes the outliers larger. Divide x by the factors."),
    ) or _hint(
        heavy, weight * factors, "x is right. Now change the weight so that x @ weight.T is what it was.",
        (weight / factors, "You divided both, so the product shrinks twice. The weight must grow."),
    )  # fmt: skip


@_exercise
def magnitude(answer: Answer) -> Hint:
    """Return an array of the weight's shape. np.quantile finds the value below which a share of an array lies."""
    weight = _random(10, 20)
    order = np.abs(weight).ravel().argsort().argsort().reshape(weight.shape)
    for share in (0.3, 0.9):
        given = answer(weight, share)
        if np.sum(given != weight * (order >= share * 200)) <= 1:
            continue
        if np.any((given != 0) & (given != weight)):
            return "The weights that stay must keep their value and their sign."
        if abs(np.mean(given == 0) - share) > 0.02:
            return f"With a sparsity of {share}, you set {np.mean(given == 0):.0%} to zero. Use a quantile of np.abs."
        return "The right number became zero, but not those nearest to zero. Compare absolute values, over all rows."
    return None


@_exercise
def importance(answer: Answer) -> Hint:
    """Return one score for each column. np.linalg.norm(a, axis=0) gives the length of each column of a."""
    x = _random(30, 6) * np.arange(1, 7)
    weight = _random(4, 6)
    activity = np.linalg.norm(x, axis=0)
    reach = np.linalg.norm(weight, axis=0)
    given = answer(x, weight)
    right = activity * reach
    return _hint(
        given, right, "Multiply the length of each column of x by the length of the same column of the weight.",
        (reach, "A neuron with large weights does nothing if it is never active. Use x too."),
        (activity, "An active neuron does nothing if its weights are zero. Use the weight too."),
        (activity + reach, "A neuron's effect is its activation times its weights, so multiply the two."),
        (right**2, "That has the right order. Take its square root to get the length."),
    )  # fmt: skip


@_exercise
def refit(answer: Answer) -> Hint:
    """np.linalg.lstsq(a, b)[0] is the solution for which a @ solution is nearest to b."""
    x = _random(40, 6) @ _random(6, 6)
    weight = _random(4, 6)
    kept = np.array([0, 2, 5])
    right = np.linalg.lstsq(x[:, kept], x @ weight.T)[0].T
    return _hint(
        answer(x, weight, kept), right, "Fit the kept columns of x to the whole layer's output, x @ weight.T.",
        (weight[:, kept], "Those are the old weights. Aim at the output of the whole layer, with all its inputs."),
        (right.T, "lstsq gives inputs by outputs, and a weight is outputs by inputs. Transpose it."),
    )  # fmt: skip


@_exercise
def softmax(answer: Answer) -> Hint:
    """Do what XSoftmax.forward does, with no call to apply. A trace that calls into Python cannot be saved."""

    def traced_and_saved() -> np.ndarray | None:
        import torch

        inputs = torch.tensor(scores), torch.tensor(mask)
        if written(*inputs) is None:
            return None
        traced = torch.jit.trace(lambda a, b: written(a, b), inputs)
        torch.jit.save(traced, io.BytesIO())
        return traced(*inputs).numpy()

    def shares(odds: np.ndarray) -> np.ndarray:
        return odds / odds.sum(-1, keepdims=True)

    written = answer.written
    scores = _random(2, 5)
    mask = np.arange(5) < 3
    return _hint(
        Answer(in_worker(traced_and_saved))(), shares(np.exp(scores) * mask),
        "Fill the masked scores with -1e9, and then take the softmax along the last axis.",
        (shares(np.exp(scores)), "You left the mask out. The scores where it is False must get no attention."),
        (shares(np.exp(scores) * ~mask), "The mask is True for the scores to keep, so fill those of ~mask."),
        (shares(np.exp(scores * mask)), "A score of 0 still gets attention. Use a large negative number."),
    )  # fmt: skip


@_exercise
def padding(answer: Answer) -> Hint:
    """Return two arrays of the new length: the ids and the mask. np.pad(a, (0, n)) puts n zeros after a."""
    for count, length in ((5, 8), (3, 12)):
        ids = np.arange(count) + 7
        padded, mask = answer(ids, length)
        spare = (0, length - count)
        hint = _hint(
            padded,
            np.pad(ids, spare),
            "Keep the ids, and add zeros after them up to the length.",
            (np.pad(ids, spare[::-1]), "Zeros in front move every token to another position. Put them at the end."),
        ) or _hint(
            mask,
            np.arange(length) < count,
            "The mask is 1 for each real token, and 0 for the padding.",
            (np.ones(length), "With a mask of all ones, the model would read the padding as words."),
            (np.arange(length) >= count, "The mask is the wrong way round. Real tokens get 1."),
        )
        if hint:
            return hint
    return None


@_exercise
def download(answer: Answer) -> Hint:
    """Return bytes. source.read_bytes() gives the whole file, and a slice of that gives a part."""
    whole = bytes(range(200))
    with tempfile.TemporaryDirectory() as folder:
        partial = Path(folder, "partial")
        partial.write_bytes(whole[:70])
        source = Path(folder, "source")
        source.write_bytes(whole)
        given = bytes(answer(partial, source))
    if given == whole[70:]:
        return None
    if given in (whole, whole[:70]):
        return "Your bytes are added to the end of the file, so leave out those that it has already."
    return f"The file has 70 of 200 bytes, and you gave {len(given)}. Start exactly where it ends."


@_exercise
def dequantizer(answer: Answer) -> Hint:
    """Return an array of floats. Lesson 1 has the formula."""
    integers = np.array([[-100, 0, 7], [3, 120, -2]])
    return _hint(
        answer(integers, 0.25, 3), (integers - 3) * 0.25, "Take the zero point away, and then multiply by the scale.",
        (integers * 0.25, "You left the zero point out. It is the integer that stands for 0."),
        ((integers + 3) * 0.25, "Quantizing added the zero point, so take it away."),
        ((integers - 3) / 0.25, "Quantizing divided by the scale, so multiply by it."),
        (integers * 0.25 - 3, "The zero point is an integer, so take it away before you multiply."),
    )  # fmt: skip


@_exercise
def folding(answer: Answer) -> Hint:
    """Return the weight as it is after so many transposes."""
    weight = _random(4, 4)
    for count, right, hint in ((2, weight, "Two transposes cancel."), (3, weight.T, "Three transposes act as one.")):
        if not _same(answer(weight, count), right):
            return f"Your result is wrong for a count of {count}. {hint}"
    return None


@_exercise
def mystery(answer: Answer, path: Path) -> Hint:
    """Give the finding's code in quotes."""
    code = answer().strip().casefold()
    if code == diagnose(path)[0].code:
        return None
    if code == "truncated-file":
        return "That was the cause in case 3, but this file was never a model. Give it to wb.diagnose."
    return "Print wb.diagnose(mystery)[0]. The code stands in square brackets."


@_exercise
def promise(answer: Answer, run: Run) -> Hint:
    """Give one number, in points. The search must have found a model."""
    assert run.quality
    low, high = run.quality.interval
    given = answer()
    if abs(given - high) < 0.051:
        return None
    mistakes = {
        run.quality.drop: "That is the loss on these rows. On others it could be larger, so look at the interval.",
        low: "That is the best case. A promise needs the other end of the interval.",
        -high: "Give the loss as a positive number of points.",
    }
    return next((x for wrong, x in mistakes.items() if abs(given - wrong) < 0.051), "Look at best.quality.interval.")


@_exercise
def rows(answer: Answer) -> Hint:
    """Give one number."""
    return _hint(
        answer(), 16, "Each halving of the width takes four times as many rows.",
        (4, "Four times as many rows only halve the width. You must halve it twice."),
        (2, "You took the square root. It is the width that follows the square root of the rows."),
    )  # fmt: skip


@_exercise
def compensation(answer: Answer) -> Hint:
    """Return the rounded weight. errors[:, :i] @ shares[:i, i] is what the earlier columns pass on to column i."""
    weight = _random(5, 12)
    shares = experiments.shares(_random(40, 12) @ _random(12, 12))
    step = np.abs(weight).max(1) / 7

    def rounded(sign: int, from_wanted: bool = True) -> np.ndarray:
        result = np.zeros_like(weight)
        errors = np.zeros_like(weight)
        for i, column in enumerate(weight.T):
            wanted = column + sign * errors[:, :i] @ shares[:i, i]
            result[:, i] = np.rint(wanted / step).clip(-7, 7) * step
            errors[:, i] = (wanted if from_wanted else column) - result[:, i]
        return result

    return _hint(
        answer(weight, step, shares), rounded(1),
        "Column i should be its own weights, plus each earlier column's error times shares[that column, i].",
        (rounded(0), "That is plain rounding to nearest. Store each error, and add the earlier ones to `wanted`."),
        (rounded(-1), "A sign is wrong, so the errors grow. An error is what you wanted minus what you got."),
        (rounded(1, False), "Measure the error from `wanted`, which includes what was passed on to this column."),
    )  # fmt: skip


@_exercise
def cache(answer: Answer) -> Hint:
    """Give one number, in bytes."""
    right = 2 * 6 * 768 * 4
    return _hint(
        answer(), right, "Count two vectors in each layer, and four bytes for each number in them.",
        (right / 2, "Each token leaves a key and a value, which makes two vectors."),
        (right / 4, "That counts numbers. Each takes four bytes."),
        (right / 6, "That is one layer. Each of the six has its own cache."),
    )  # fmt: skip


@_exercise
def narrowing(answer: Answer) -> Hint:
    """Return an array of the shape of x. The rows of np.linalg.svd(x, full_matrices=False)[2] are the directions."""
    x = _random(30, 8) @ _random(8, 8)
    directions = np.linalg.svd(x, full_matrices=False)[2]
    return _hint(
        answer(x, 3), x @ directions[:3].T @ directions[:3], "Multiply x by best.T to narrow it, and that by best.",
        (x @ directions[:3].T, "That is the narrow form. Multiply it by the same directions to widen it again."),
        (x, "You kept all the directions. Keep only the first `width` rows."),
        (x @ directions[-3:].T @ directions[-3:], "Those are the least important directions. The best come first."),
        (x @ directions[:, :3] @ directions[:, :3].T, "The directions are the rows of that matrix, not its columns."),
    )  # fmt: skip


@_exercise
def step(answer: Answer) -> Hint:
    """Return the new weight. The gradient has the weight's shape, which is outputs by inputs."""
    weight = _random(3, 5)
    x = _random(20, 5)
    wanted = _random(20, 3)
    gradient = (x @ weight.T - wanted).T @ x / len(x)
    return _hint(
        answer(weight, x, wanted, 0.1), weight - 0.1 * gradient, "The gradient is error.T @ x / len(x).",
        (weight + 0.1 * gradient, "That step goes uphill. The error is the student's output minus the teacher's."),
        (weight - 0.1 * gradient * len(x), "Average over the tokens, by dividing by len(x)."),
        (weight - gradient, "Multiply the gradient by the rate, or the step is too long."),
        (gradient, "That is the gradient. Return the weight after a step against it."),
    )  # fmt: skip
