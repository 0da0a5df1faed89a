"""The plots of runs: size, latency and quality side by side, what pruning kept, and one layer's histograms."""

from typing import Any

import numpy as np

from workbench.core import Histogram, Layer
from workbench.measure.size import PARTS
from workbench.ui.figures import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, YELLOW, figure, plain_ticks, to_svg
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


def overview(runs: list[Any], current: Run) -> str:
    """Return the three plots as SVG, for measured runs. `current` is among them and gives the baseline."""
    others = [run for run in runs if run.id != current.id]
    with_bars = [run for run in runs if run not in others[: 1 - MAX_BARS]]
    with figure(7, 1.95) as drawing:
        size, latency, quality = drawing.subplots(1, 3, width_ratios=(1, 0.8, 1.4))
        _sizes(size, with_bars, current)
        _latencies(latency, with_bars, current)
        labels = _trade_off(quality, runs, current)
        drawing.legend(
            loc="outside lower center",
            ncols=7,
            handlelength=1,
            columnspacing=0.9,
            handletextpad=0.4,
            borderpad=0,
            fontsize=8,
        )
        drawing.draw_without_rendering()  # which settles where the points are
        _label_apart(quality, labels)
        return to_svg(drawing)


def _names(runs: list[Any]) -> list[str]:
    return ["original", *(f"#{run.number}" for run in runs)]


def _sizes(axes: Any, runs: list[Any], current: Any) -> None:
    sizes = [current.size.original_parts, *(run.size.parts for run in runs)]
    left = [0.0] * len(sizes)
    for part, colour in zip(PARTS, (BLUE, ORANGE, GREEN, INK, YELLOW), strict=True):
        widths = [size.get(part, 0) / 1e6 for size in sizes]
        label = ("other parts" if part == "other" else part) if max(widths) > sum(sizes[0].values()) / 1e9 else None
        axes.barh(range(len(sizes)), widths, left=left, color=colour, label=label, height=0.7, tick_label=_names(runs))
        left = [start + width for start, width in zip(left, widths, strict=True)]
    axes.set(title="Size, MB", ylim=(len(sizes) - 0.4, -0.6))


def _speeds(run: Any) -> tuple[float, float]:
    """Return the run's latency and the original's or, for a run that writes, their tokens a second."""
    speed = run.generation
    if speed:
        return speed.tokens_per_second, speed.baseline_tokens_per_second
    return run.latency.median_ms, run.latency.baseline_ms


def _latencies(axes: Any, runs: list[Any], current: Any) -> None:
    medians = [_speeds(current)[1], *(_speeds(run)[0] for run in runs)]
    spreads = [current.latency.baseline_spread_ms, *(run.latency.spread_ms for run in runs)]
    colours = [GREY, *(PURPLE if run.id == current.id else GREY for run in runs)]
    errors = None if current.generation else [spread / 2 for spread in spreads]
    axes.barh(range(len(medians)), medians, xerr=errors, color=colours, ecolor=INK, capsize=2, height=0.7)
    axes.set(
        title="Tokens a second" if current.generation else "Latency, ms",
        xlim=0,
        ylim=(len(medians) - 0.4, -0.6),
        yticks=[],
    )


def _trade_off(axes: Any, runs: list[Any], current: Any) -> list[tuple[str, Point]]:
    """Draw quality against latency, and return each point's label and place, the most important first."""
    quality = current.quality
    points = [(_speeds(current)[1], 0.0)]
    labels = [("original", (points[0][0], quality.after(0)))]
    axes.plot(*labels[0][1], "s", color=GREY, markersize=5)
    for index, run in enumerate(sorted(runs, key=lambda run: run.id != current.id)):
        points.append((_speeds(run)[0], -run.quality.drop))
        place = (points[-1][0], quality.after(run.quality.drop))
        colour = GREY if index else PURPLE
        axes.vlines(place[0], *map(quality.after, run.quality.interval), color=colour, lw=0.7)
        legend = dict(enumerate(["this run", "the others"])).get(index)
        axes.plot(*place, "o", color=colour, markersize=5, label=legend, zorder=2 if index else 3)
        labels.append((f"#{run.number}", place))
    sign = -1 if current.generation else 1  # more tokens a second are better
    front = [(sign * x, quality.after(-gain)) for x, gain in pareto_front([(sign * x, y) for x, y in points])]
    axes.step(*zip(*front, strict=True), "--", where="post", color=INK, lw=1, label="Pareto front (unbeaten)")
    axes.set_title("Quality against tokens a second" if current.generation else "Quality against latency, ms")
    axes.set_ylabel(quality.metric, parse_math=False)
    axes.yaxis.set_inverted(quality.after(1) > quality.after(0))  # better is up
    axes.set_xscale("log")  # the original is several times slower, and would crowd the runs into a corner
    axes.xaxis.get_major_locator().set_params(subs=(1, 2, 5))
    plain_ticks(axes.xaxis)
    axes.margins(x=0.14, y=0.16)
    return labels


def _label_apart(axes: Any, labels: list[tuple[str, Point]]) -> None:
    """Put each label at a corner of its point where it covers nothing. One with no free corner is left out."""
    from matplotlib.transforms import Bbox

    taken = [Bbox([point - 3, point + 3]) for point in axes.transData.transform([place for _, place in labels])]
    for text, place in labels:
        for x, y in ((1, 1), (-1, 1), (1, -1), (-1, -1)):
            corner = {"ha": "left" if x > 0 else "right", "va": "bottom" if y > 0 else "top", "fontsize": 8}
            label = axes.annotate(text, place, xytext=(3 * x, 3 * y), textcoords="offset points", **corner)
            label.set_in_layout(False)
            box = label.get_window_extent()
            if not box.count_overlaps(taken) and box.x1 < axes.bbox.x1 + 4:
                taken.append(box)
                break
            label.remove()


def layer_view(run: Run, layer: Layer | None) -> str:
    per_layer = {"heads": run.recipe.heads, "neurons": run.recipe.neurons}
    kept = {kind: counts for kind, counts in per_layer.items() if counts}
    kept |= {"widths": run.widths} if run.widths else {}
    shown = {} if layer is None or layer.weights is None else {"Weights": layer.weights, "Inputs": layer.activations}
    if not (kept or shown or run.training):
        return ""
    with figure(7, 2) as drawing:
        curve = run.training.curve if run.training and not shown else ()
        ratios = [1] * len(kept) + [1.6] * len(shown)
        if curve:
            ratios.append(1.3)
        panels = iter(drawing.subplots(1, len(ratios), width_ratios=ratios, squeeze=False)[0])
        for kind, counts in kept.items():
            _kept(next(panels), kind, counts, (run.unpruned or {})[kind])
        for title, histogram in shown.items():
            assert histogram
            _histogram(next(panels), title, histogram)
        if curve:
            axes = next(panels)
            axes.plot(*(np.array(curve) / (1000, 1)).T, color=BLUE)
            axes.set(title="Distillation's loss", xlabel="thousands of tokens", ylim=(0, None))
        return to_svg(drawing)


def _kept(axes: Any, kind: str, counts: tuple[int, ...], whole: tuple[int, ...]) -> None:
    axes.bar(range(len(whole)), whole, color=GREY, alpha=0.35)
    axes.bar(range(len(counts)), counts, color=BLUE)
    place = "sub-layer" if kind == "widths" else "layer"
    axes.set(title=f"{kind.capitalize()} kept", xlabel=place, xticks=range(0, len(whole), 1 + len(whole) // 7))


def _histogram(axes: Any, title: str, histogram: Histogram) -> None:
    edges = np.linspace(histogram.low, histogram.high, len(histogram.counts) + 1)
    axes.stairs(histogram.counts, edges, fill=True, color=BLUE)
    every = 1 + (len(histogram.grid) - 1) // MAX_LINES
    axes.vlines(histogram.grid[::every], 0, 1, transform=axes.get_xaxis_transform(), color=ORANGE, lw=0.5)
    unit = "steps of the scale" if title == "Weights" and histogram.grid else "value"
    lines = f"; a line every {every} levels" if every > 1 else "; a line at each level" if histogram.grid else ""
    axes.set_yscale("symlog")
    axes.set(title=title, xlabel=unit + lines, yticks=[], ylabel="log count")
