"""The Zeros tab: each weight's pattern and storage, and the sparsity at which skipping zeros begins to pay."""

from collections.abc import Mapping
from html import escape
from typing import Any

import ipywidgets as w

from workbench.bench import Bench
from workbench.core import Point
from workbench.targets import TARGETS
from workbench.ui.activity import Activity
from workbench.ui.controls import Controls
from workbench.ui.widgets import Table, hint, show, styled
from workbench.workspace import Run


class Zeros(w.VBox):
    def __init__(self, bench: Bench, activity: Activity, controls: Controls) -> None:
        self._bench = bench
        self._activity = activity
        self._controls = controls
        self._screen = activity.screen
        self._patterns: dict[str, Mapping[str, Any]] = {}
        self._points: list[Point] = []
        self._curve_of = ""
        self.find = activity.button("Show the zeros", "Draw where each weight of this run is zero", self._find)
        self.curve = activity.button("Find the break-even", "Compile and time the model at five sparsities", self._time)
        self.about = hint()
        self.plot = styled(w.HTML(), "plot")
        self.table = Table(columns=["Weight", "Zeros", "Stored as"])
        self.table.observe(lambda _: self._draw(), "current")
        super().__init__([self.plot, self.about, w.HBox([self.find, self.curve]), self.table])

    def enter(self, runs: list[Run], current: Run | None) -> None:
        run = self._screen.usable
        patterns = self._patterns.get(run.id, {}) if run else {}
        stored = {weight.name: weight for weight in run.weights} if run else {}
        rows = {x.name: [f"{x.zeros:.0%}", f"{x.layout}: {x.reason}".removesuffix(": ")] for x in stored.values()}
        rows = rows or {name: [f"{1 - pattern.mean():.0%}", "dense"] for name, pattern in patterns.items()}
        self.table.rows = [[name, name, *cells] for name, cells in rows.items()]
        self.table.current = self.table.current if self.table.current in rows else next(iter(rows), "")
        obstacle = TARGETS["tvm"].unavailable()
        about = "Each row is a weight matrix of this run." if run else "The zeros of a finished run show here."
        curve = obstacle or self._curve_of or "The break-even takes a few minutes, with the block shape under Advanced."
        self.about.value = escape(f"{about} {curve}")
        for widget, visible in ((self.find, run and not patterns), (self.curve, not obstacle), (self.table, rows)):
            show(widget, visible)
        self._draw()

    def _draw(self) -> None:
        from workbench.ui.zero_plots import zero_view

        patterns = self._patterns.get(self._screen.chosen, {})
        self.plot.value = zero_view(patterns.get(self.table.current), self._points)

    def _find(self) -> None:
        run = self._screen.usable
        if run:
            self._patterns = {run.id: self._bench.patterns(run, progress=self._activity.progress)}

    def _time(self) -> None:
        from workbench.ui.zero_plots import break_even_text

        block = self._controls.block.control.value
        model = self._bench.model_name
        self._points = self._bench.sparsity_curve(block=block, progress=self._activity.progress)
        self._curve_of = f"For {model} in {block[0]}x{block[1]} blocks: {break_even_text(self._points)}"
