"""Where a weight's zeros are, and latency against sparsity."""

from typing import Any

import numpy as np

from workbench.core import Point
from workbench.ui.figures import BLUE, GREY, INK, ORANGE, figure, to_svg

CORNER = (64, 128)


def break_even(points: list[Point]) -> float | None:
    """Return the sparsity from which the sparse model stays faster, interpolated between points, or None."""
    slower = [index for index, point in enumerate(points) if point.speedup < 1]
    if not slower or slower[-1] == len(points) - 1:
        return None if slower else points[0].sparsity
    below, above = points[slower[-1] : slower[-1] + 2]
    return float(np.interp(-1, [-1 / below.speedup, -1 / above.speedup], [below.sparsity, above.sparsity]))


def break_even_text(points: list[Point]) -> str:
    even = break_even(points)
    if even is None:
        return f"sparse TVM is still slower than dense ONNX Runtime at {points[-1].sparsity:.0%} zeros."
    best = f"At {points[-1].sparsity:.0%} it is {points[-1].speedup:.1f} times as fast."
    return f"sparse TVM beats dense ONNX Runtime from {even:.0%} zeros on. {best}"


def zero_view(pattern: np.ndarray | None, points: list[Point]) -> str:
    if pattern is None and not points:
        return ""
    with figure(7, 2.3) as drawing:
        panels = iter(drawing.subplots(1, (pattern is not None) + bool(points), squeeze=False)[0])
        if pattern is not None:
            _pattern(next(panels), pattern)
        if points:
            _curve(next(panels), points)
        return to_svg(drawing)


def _pattern(axes: Any, pattern: np.ndarray) -> None:
    from matplotlib.colors import ListedColormap

    corner = pattern[: CORNER[0], : CORNER[1]]
    axes.imshow(corner, cmap=ListedColormap(["none", BLUE]), vmin=0, vmax=1, interpolation="none")
    axes.set(title=f"{1 - pattern.mean():.0%} zeros; the others are blue")
    axes.set(xlabel=f"inputs, of {pattern.shape[1]}", ylabel=f"outputs, of {len(pattern)}")


def _curve(axes: Any, points: list[Point]) -> None:
    shares = [100 * point.sparsity for point in points]
    axes.plot(shares, [point.sparse_ms for point in points], "o-", color=ORANGE, label="sparse TVM")
    axes.plot(shares, [point.dense_ms for point in points], "s-", color=GREY, label="dense ONNX Runtime")
    even = break_even(points)
    if even is not None:
        axes.axvline(100 * even, color=INK, lw=1, ls="--", label=f"break-even, {even:.0%}")
    axes.set(
        title="Sparse never wins here" if even is None else f"Sparse wins from {even:.0%} zeros on",
        xlabel="zeros, %",
        ylabel="ms",
        ylim=0,
    )
    axes.legend(loc="lower left")
