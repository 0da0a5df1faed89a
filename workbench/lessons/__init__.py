"""What the lessons' notebooks import."""

from workbench.lessons.exercises import check
from workbench.lessons.experiments import int8_error, round_trip, shares
from workbench.lessons.feedback import attempt, attempt_each, progress, reveal, tvm_or_reason
from workbench.lessons.material import (
    PICTURES,
    REVIEWS,
    SENTIMENT,
    SMALL,
    WRITER,
    foggy_pictures,
    layer,
    step_times,
    timings,
    with_outliers,
)
from workbench.lessons.plots import budget, calls, outliers, pattern, refit, rounding
from workbench.lessons.real_model import try_on_model
from workbench.lessons.views import answers, loss_curve, train_layer
from workbench.ui.lesson_widgets import compare, curve, drag, graphs, write

__all__ = [
    "PICTURES", "REVIEWS", "SENTIMENT", "SMALL", "WRITER", "answers", "attempt", "attempt_each", "budget", "calls",
    "check", "compare", "curve", "drag", "foggy_pictures", "graphs", "int8_error", "layer", "loss_curve", "outliers",
    "pattern", "progress", "refit", "reveal", "round_trip", "rounding", "shares", "step_times", "timings",
    "train_layer", "try_on_model", "tvm_or_reason", "with_outliers", "write",
]  # fmt: skip
