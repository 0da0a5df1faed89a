"""The plots of runs: size, latency and quality side by side, what pruning kept, and one layer's histograms."""

from typing import Any

import numpy as np
from matplotlib.ticker import LogLocator

from workbench.core import Histogram, Layer
from workbench.measure.size import PARTS
from workbench.ui.figures import BLUE, GREEN, GREY, INK, ORANGE, figure, plain_ticks, to_svg
from workbench.workspace import Run

MAX_BARS = 8
Point = tuple[float, float]
MAX_LINES = 33


def pareto_front(points: list[Point]) -> list[Point]:
    """Return the (latency, quality) points that no other beats on both."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or point[1] > front[-1][1]:
            front.append(point)
    return front


def overview(runs: dict[int, Any], current: Run) -> str:
    """Return the three plots as SVG, for measured runs by number. `current` is among them and gives the baseline."""
    others = [number for number, run in runs.items() if run.id != current.id]
    with_bars = {number: run for number, run in runs.items() if number not in others[: 1 - MAX_BARS]}
    with figure(7, 2.3) as drawing:
        size, latency, quality = drawing.subplots(1, 3, width_ratios=(1, 1, 1.3))
        _sizes(size, with_bars, current)
        _latencies(latency, with_bars, current)
        _trade_off(quality, runs, current)
        drawing.legend(loc="outside lower center", ncols=5, handlelength=1.2, columnspacing=1.2, borderpad=0)
        return to_svg(drawing)


def _names(runs: dict[int, Any]) -> list[str]:
    return ["original", *(f"#{number}" for number in runs)]


def _sizes(axes: Any, runs: dict[int, Any], current: Any) -> None:
    sizes = [current.size.original_parts, *(run.size.parts for run in runs.values())]
    left = [0.0] * len(sizes)
    for part, colour in zip(PARTS, (BLUE, ORANGE, GREEN, GREY), strict=True):
        widths = [size.get(part, 0) / 1e6 for size in sizes]
        axes.barh(_names(runs), widths, left=left, color=colour, label=part, height=0.7)
        left = [start + width for start, width in zip(left, widths, strict=True)]
    axes.set(title="Size", xlabel="MB", ylim=(len(sizes) - 0.4, -0.6))


def _latencies(axes: Any, runs: dict[int, Any], current: Any) -> None:
    medians = [current.latency.baseline_ms, *(run.latency.median_ms for run in runs.values())]
    spreads = [current.latency.baseline_spread_ms, *(run.latency.spread_ms for run in runs.values())]
    colours = [GREY, *(ORANGE if run.id == current.id else BLUE for run in runs.values())]
    errors = [spread / 2 for spread in spreads]
    axes.barh(_names(runs), medians, xerr=errors, color=colours, ecolor=INK, capsize=2, height=0.7)
    axes.set(title="Latency", xlabel="ms, median and spread", xlim=0, ylim=(len(medians) - 0.4, -0.6), yticks=[])


def _trade_off(axes: Any, runs: dict[int, Any], current: Any) -> None:
    quality = current.quality
    points = [(current.latency.baseline_ms, 0.0)]
    axes.plot(points[0][0], quality.after(0), "s", color=GREY)
    axes.annotate("original", (points[0][0], quality.after(0)), xytext=(4, 5), textcoords="offset points", ha="right")
    for index, (number, run) in enumerate(runs.items()):
        points.append((run.latency.median_ms, -run.quality.drop))
        place, colour = (points[-1][0], quality.after(run.quality.drop)), ORANGE if run.id == current.id else BLUE
        axes.vlines(place[0], *map(quality.after, run.quality.interval), color=colour, lw=0.7)
        axes.plot(*place, "o", color=colour, markersize=5)
        axes.annotate(f"#{number}", place, xytext=(3, 4 if index % 2 else -10), textcoords="offset points")
    front = [(latency, quality.after(-gain)) for latency, gain in pareto_front(points)]
    axes.step(*zip(*front, strict=True), "--", where="post", color=INK, lw=1, label="Pareto front")
    axes.set(title="Quality against latency", xlabel="ms", ylabel=quality.metric)
    axes.yaxis.set_inverted(quality.after(1) > quality.after(0))  # better is up
    axes.set_xscale("log")  # the original is several times slower, and would crowd the runs into a corner
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    plain_ticks(axes.xaxis)
    axes.margins(x=0.12, y=0.14)


def layer_view(run: Run, layer: Layer | None) -> str:
    kept = {kind: counts for kind in ("heads", "neurons") if (counts := getattr(run.recipe, kind))}
    shown = {} if layer is None or layer.weights is None else {"Weights": layer.weights, "Inputs": layer.activations}
    if not kept and not shown:
        return ""
    with figure(7, 2) as drawing:
        ratios = [1] * len(kept) + [1.6] * len(shown)
        panels = iter(drawing.subplots(1, len(ratios), width_ratios=ratios, squeeze=False)[0])
        for kind, counts in kept.items():
            _kept(next(panels), kind, counts, (run.unpruned or {})[kind])
        for title, histogram in shown.items():
            assert histogram
            _histogram(next(panels), title, histogram)
        return to_svg(drawing)


def _kept(axes: Any, kind: str, counts: tuple[int, ...], whole: tuple[int, ...]) -> None:
    axes.bar(range(len(whole)), whole, color=GREY, alpha=0.35)
    axes.bar(range(len(counts)), counts, color=BLUE)
    axes.set(title=f"{kind.capitalize()} kept", xlabel="layer", xticks=range(0, len(whole), 1 + len(whole) // 8))


def _histogram(axes: Any, title: str, histogram: Histogram) -> None:
    edges = np.linspace(histogram.low, histogram.high, len(histogram.counts) + 1)
    axes.stairs(histogram.counts, edges, fill=True, color=BLUE)
    every = 1 + (len(histogram.grid) - 1) // MAX_LINES
    axes.vlines(histogram.grid[::every], 0, 1, transform=axes.get_xaxis_transform(), color=ORANGE, lw=0.5)
    unit = "in steps" if title == "Weights" and histogram.grid else "value"
    lines = f"; line per {every} levels" if every > 1 else "; line per level" if histogram.grid else ""
    axes.set_yscale("symlog")
    axes.set(title=title, xlabel=unit + lines, yticks=[], ylabel="log count")
