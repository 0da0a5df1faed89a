"""What the lessons' notebooks import."""

from workbench.lessons.cases import broken_files
from workbench.lessons.exercises import check
from workbench.lessons.experiments import int8_error, round_trip, shares
from workbench.lessons.feedback import attempt, attempt_each, measured, note, passed, progress, reveal, tvm_or_reason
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
from workbench.lessons.number_formats import formats
from workbench.lessons.plots import budget, calls, outliers, pattern, refit, rounding
from workbench.lessons.products import product_times, speeds
from workbench.lessons.real_model import try_on_model
from workbench.lessons.rounded_training import train_rounded
from workbench.lessons.views import answers, errors, loss_curve, train_layer
from workbench.ui.lesson_widgets import compare, curve, drag, graphs, write

__all__ = [
    "PICTURES", "REVIEWS", "SENTIMENT", "SMALL", "WRITER", "answers", "attempt", "attempt_each", "broken_files",
    "budget", "calls", "check", "compare", "curve", "drag", "errors", "foggy_pictures", "formats", "graphs",
    "int8_error", "layer", "loss_curve", "measured", "note", "outliers", "passed", "pattern", "product_times",
    "progress", "refit", "reveal", "round_trip", "rounding", "shares", "speeds", "step_times", "timings", "train_layer",
    "train_rounded", "try_on_model", "tvm_or_reason", "with_outliers", "write",
]  # fmt: skip
