"""What the lessons' notebooks import."""

from workbench.lessons.exercises import check
from workbench.lessons.experiments import int8_error, round_trip
from workbench.lessons.feedback import attempt, attempt_each, progress, reveal, tvm_or_reason
from workbench.lessons.material import SENTIMENT, SMALL, layer, timings, with_outliers
from workbench.lessons.plots import budget, calls, outliers, pattern, refit, rounding
from workbench.ui.lesson_widgets import compare, curve, drag, graphs

__all__ = [
    "SENTIMENT", "SMALL", "attempt", "attempt_each", "budget", "calls", "check", "compare", "curve", "drag", "graphs",
    "int8_error", "layer", "outliers", "pattern", "progress", "refit", "reveal", "round_trip", "rounding", "timings",
    "tvm_or_reason", "with_outliers",
]  # fmt: skip
