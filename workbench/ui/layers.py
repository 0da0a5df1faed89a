"""The Layers tab: where a run's bytes, time and error are, and which layers to keep in float."""

from html import escape

import ipywidgets as w

from workbench.bench import Bench
from workbench.core import Layer
from workbench.core.card import megabytes
from workbench.ui.activity import Activity
from workbench.ui.widgets import Table, hint, show, styled
from workbench.workspace import Run

ABOUT = "Error is how far the output moves if this layer alone is quantized. Ticked layers stay in float next run."


class Layers(w.VBox):
    def __init__(self, bench: Bench, activity: Activity) -> None:
        self._bench = bench
        self._activity = activity
        self._screen = activity.screen
        self._found: dict[str, list[Layer]] = {}
        tooltip = "Profile it, and quantize one layer at a time"
        self.analyse = activity.button("Analyse this run", tooltip, self._analyse)
        self.about = hint()
        self.plot = styled(w.HTML(), "plot")
        self.table = Table(columns=["Layer", "Size", "Time", "Error"], tick_label="Float")
        self.table.observe(lambda _: self._draw(), "current")
        self._filling = False
        self.table.observe(lambda _: self._tick(), "ticked")
        super().__init__([self.plot, self.about, w.HBox([self.analyse]), self.table])

    def _tick(self) -> None:
        run = self._screen.usable
        if run and not self._filling:
            self._screen.keep_in_float(run.job.model.name, self.table.ticked)

    def enter(self, runs: list[Run], current: Run | None) -> None:
        run = self._screen.usable
        self._filling = True
        self.table.ticked = self._screen.kept_in_float(run.job.model.name) if run else []
        self._filling = False
        layers = self._found.get(run.id, []) if run else []
        show(self.analyse, run and not layers)
        show(self.table, layers)
        widths = f" The hidden widths are {', '.join(map(str, run.widths))}." if run and run.widths else ""
        twin = " The layers are measured as ONNX." if run and run.recipe.target != "onnx" else ""
        self.about.value = escape(ABOUT + twin + widths) if run else "The layers of a finished run show here."
        roots = {layer.name.partition(".")[0] for layer in layers if "." in layer.name}
        root = f"{roots.pop()}." if len(roots) == 1 < len(layers) else ""  # the model's own name tells nothing
        rows = []
        for layer in layers:
            is_float = run and layer.name in run.recipe.keep_float
            name = layer.name.removeprefix(root) + (" (float in this run)" if is_float else "")
            figures = [megabytes(layer.size_bytes), f"{layer.time_ms:.2f} ms", f"{layer.error:.2f} %"]
            rows.append([layer.name, name, *figures])
        if rows != self.table.rows:
            self.table.rows = rows
            self.table.current = next((layer.name for layer in layers if layer.weights), "")
        self._draw()

    def _draw(self) -> None:
        from workbench.ui.plots import layer_view

        run = self._screen.usable
        chosen = [layer for layer in self._found.get(run.id if run else "", []) if layer.name == self.table.current]
        self.plot.value = layer_view(run, chosen[0] if chosen else None) if run else ""

    def _analyse(self) -> None:
        run = self._screen.usable
        if run:
            self._found[run.id] = self._bench.layers(run, progress=self._activity.progress)
