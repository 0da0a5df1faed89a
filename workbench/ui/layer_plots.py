"""What pruning kept in each layer, and one layer's histograms."""

from typing import Any

import numpy as np

from workbench.core import Histogram, Layer
from workbench.ui.figures import BLUE, GREY, ORANGE, figure, to_svg
from workbench.workspace import Run

MAX_LINES = 33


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
