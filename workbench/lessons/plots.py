"""What a lesson's sliders draw. Each function gives HTML."""

from html import escape
from typing import Any

import numpy as np

from workbench.core.card import html_table, megabytes, milliseconds
from workbench.lessons import experiments
from workbench.prune import strongest
from workbench.ui.figures import BLUE, GREEN, GREY, ORANGE, figure, plain_ticks, sparing_memory, to_svg
from workbench.ui.zero_plots import zero_view
from workbench.workspace import Run

SIZE = (7, 2.2)


def _captioned(text: str, drawing: Any) -> str:
    return f"<b>{escape(text)}</b>{to_svg(drawing)}"


@sparing_memory
def rounding(weight: np.ndarray, bits: int, clip: float, symmetric: bool, per_channel: bool, group: int) -> str:
    ours, cost = experiments.round_trip(weight, bits, clip, symmetric, per_channel, group)
    first = experiments.sharing(weight, per_channel, group)[0]
    scale, zero, integers = experiments.grid(first, bits, clip, symmetric)
    with figure(*SIZE) as drawing:
        left, right = drawing.subplots(1, 2)
        left.hist(first, 80, color=BLUE, log=True, histtype="stepfilled")
        levels = (integers - zero) * scale
        left.vlines(levels, 0, 1, transform=left.get_xaxis_transform(), color=ORANGE, lw=0.5)
        plain_ticks(left.yaxis)
        left.set(title=f"{first.size:,} weights share this grid", xlabel="value", ylabel="count")
        right.plot(weight[0, :48], "o", color=BLUE, markersize=3, label="the original")
        right.plot(ours[0, :48], "_", color=ORANGE, label="after quantizing")
        right.set(title="The first 48 weights")
        drawing.legend(loc="outside lower right", ncols=2)
        error = experiments.relative_error(ours, weight)
        caption = f"The error is {error:.1f}%, at {cost:.2f} bits a weight. "
        caption += f"The grid below has scale {scale[0]:.2g}, zero point {zero[0]:.0f}."
        return _captioned(caption, drawing)


@sparing_memory
def calls(times: np.ndarray, skip: int, count: int) -> str:
    used = times[skip : skip + count]
    with figure(*SIZE) as drawing:
        axes = drawing.subplots()
        axes.plot(times, ".", color=GREY)
        axes.plot(range(skip, skip + len(used)), used, ".", color=ORANGE)
        axes.set(xlabel="call", ylabel="ms")
        figures = f"mean {used.mean():.2f}, median {np.median(used):.2f}, least {used.min():.2f}"
        return _captioned(f"The orange calls, in ms: {figures}.", drawing)


@sparing_memory
def outliers(x: np.ndarray, weight: np.ndarray, size: float, smoothing: float) -> str:
    smooth = experiments.with_outlier(x, weight, size, smoothing)[0]
    error = experiments.int8_error(x, weight, size, smoothing)
    peaks = np.abs(smooth).max(0)
    step = np.ptp(smooth) / 255
    with figure(*SIZE) as drawing:
        axes = drawing.subplots()
        axes.semilogy(peaks, ".", color=BLUE, markersize=3, label="each channel's largest value")
        axes.axhline(step, color=ORANGE, label="one step of the 8-bit grid")
        plain_ticks(axes.yaxis)
        axes.set(xlabel="input channel")
        drawing.legend(loc="outside lower right", ncols=2)
        caption = f"A typical channel reaches {np.median(peaks) / step:.1f} steps. The output's error is {error:.1f}%."
        return _captioned(caption, drawing)


@sparing_memory
def pattern(weight: np.ndarray, sparsity: float, height: int) -> str:
    kept = strongest(np.square(weight), (height, 1), sparsity)
    empty = 1 - kept.reshape(-1, 16, kept.shape[1]).any(1).mean()
    error = experiments.relative_error(weight * kept, weight)
    caption = f"{empty:.0%} of the vectors of 16 weights can be skipped. The weight's error is {error:.0f}%."
    return f"<b>{caption}</b>{zero_view(kept, [])}"


@sparing_memory
def refit(x: np.ndarray, weight: np.ndarray, kept: float) -> str:
    cut, refitted = experiments.cut_and_refit(x, weight, kept)
    with figure(7, 1.3) as drawing:
        axes = drawing.subplots()
        axes.bar_label(axes.barh(["cut, then refitted", "cut"], [refitted, cut], color=[GREEN, ORANGE]), fmt=" %.1f")
        axes.set(xlim=(0, 100), xlabel="error of the layer's output on other tokens, %")
        return _captioned(f"{round(kept * x.shape[1])} of {x.shape[1]} neurons are kept.", drawing)


def budget(runs: list[Run], found: Run, max_drop: float) -> str:
    """Return a table of a search's trials, fastest first, that shows which of them `max_drop` would allow."""
    trials: Any = [(run, trial.estimated_drop) for trial in found.trials for run in runs if run.id == trial.run_id]
    rows = []
    for run, drop in sorted(trials, key=lambda trial: trial[0].latency.median_ms):
        size = megabytes(run.size_bytes)
        latency = milliseconds(run.latency.median_ms)
        rows.append([run.recipe.label, size, latency, f"{drop:.2f}", "yes" if drop <= max_drop else ""])
    return html_table(["Trial", "Size", "Latency", "May lose", "Within the budget"], rows)
