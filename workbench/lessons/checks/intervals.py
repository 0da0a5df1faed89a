"""The checks on what a score can promise."""

import math

from workbench.lessons.checks import Hint, exercise, hint_for
from workbench.lessons.feedback import Answer
from workbench.workspace import Run


@exercise
def promise(answer: Answer, run: Run) -> Hint:
    """Give one number, in points. The search must have found a model."""
    assert run.quality
    low, high = run.quality.interval
    given = float(answer())
    if high - 0.051 < given <= math.ceil(high):  # a promise may be rounded up
        return None
    mistakes = {
        run.quality.drop: "That is the loss on these rows. On others it could be larger, so look at the interval.",
        low: "That is the best case. A promise needs the other end of the interval.",
        -high: "Give the loss as a positive number of points.",
    }
    for wrong, hint in mistakes.items():
        if abs(given - wrong) < 0.051:
            return hint
    return "That is safe, but you can promise better." if given > high else "Look at best.quality.interval."


@exercise
def rows(answer: Answer) -> Hint:
    """Give one number."""
    return hint_for(
        float(answer()), 16, "Each halving of the width takes four times as many rows.",
        (4, "Four times as many rows only halve the width. You must halve it twice."),
        (2, "You took the square root. It is the width that follows the square root of the rows."),
        (8, "Each of the two halvings takes four times the rows. Multiply those factors, and do not add them."),
        (1 / 16, "A narrower interval takes more rows, and not fewer."),
    )  # fmt: skip
