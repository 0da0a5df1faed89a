"""Measures a cascade, whose speed and quality both depend on which model gets which text."""

import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from workbench.core import Fault, track
from workbench.inputs import Batch, Inputs, Runner, shape_of
from workbench.measure.verification import TOLERANCE, place_of, run_case

T = TypeVar("T")
Student = Callable[[Batch], list[np.ndarray]]
"""It gives the student's logits and its confidence."""
MOST_BATCHES_SORTED = 2000


class Answers(NamedTuple):
    """What each model makes of each row when it is given alone, and the seconds that it takes."""

    student: np.ndarray
    confidence: np.ndarray
    large: np.ndarray
    student_seconds: np.ndarray
    large_seconds: np.ndarray

    def logits(self, threshold: float) -> np.ndarray:
        return np.where(self.confidence[:, None] > threshold, self.student, self.large)

    def early(self, threshold: float) -> float:
        return float(np.mean(self.confidence > threshold))

    def time(self, threshold: float) -> float:
        """Return the time for all the rows, as a multiple of what the large model takes alone."""
        hard_seconds = self.large_seconds[self.confidence <= threshold].sum()
        return float((self.student_seconds.sum() + hard_seconds) / self.large_seconds.sum())


def ask_both(student: Student, large: Runner, inputs: Inputs) -> Answers:
    """Run the two in turn, as the joined file does, so that neither finds its weights in the processor's cache."""
    rows = []
    for group in track(inputs.in_order(1)):
        batch = inputs.batch(group)
        start = timeit.default_timer()
        logits, confidence = student(batch)
        between = timeit.default_timer()
        large_logits = large(batch)
        end = timeit.default_timer()
        rows.append((logits[0], confidence[0], large_logits[0], between - start, end - between))
    return Answers(*(np.array(column) for column in zip(*rows, strict=True)))


def check_routing(joined: Runner, student: Student, large: Runner, threshold: float, batches: Sequence[Batch]) -> None:
    """Raise a Fault unless each row gets the answer of the model that it belongs to."""
    for batch in batches:
        expected, confidence = student(batch)
        is_hard = confidence <= threshold
        if is_hard.any():
            expected[is_hard] = large({name: array[is_hard] for name, array in batch.items()})
        output = run_case(joined, (batch, expected))
        if not np.allclose(output, expected, rtol=TOLERANCE, atol=TOLERANCE):
            message = f"On {place_of(batch)} the cascade does not answer as its two models do."
            raise Fault("output-mismatch", message, "Leave the cascade out.")


def typical_batches(inputs: Inputs, batch_size: int, is_hard: Callable[[Batch], np.ndarray], count: int) -> list[Batch]:
    """Return so many batches of real rows, with the same mix of lengths and of hard rows as all of them have."""
    groups = inputs.in_order(batch_size)
    batches = [inputs.batch(group) for group in evenly(groups, MOST_BATCHES_SORTED)]
    chosen = evenly(sorted(batches, key=partial(_difficulty, is_hard)), count)
    return [chosen[index] for index in np.random.default_rng(0).permutation(len(chosen))]


def _difficulty(is_hard: Callable[[Batch], np.ndarray], batch: Batch) -> tuple[int, int]:
    return int(is_hard(batch).sum()), shape_of(batch)[1]


def evenly(items: Sequence[T], count: int) -> list[T]:
    """Return the middle item of each of `count` equal stretches."""
    count = min(count, len(items))
    return [items[int((stretch + 0.5) * len(items) / count)] for stretch in range(count)]
