"""The Layers tab: where a run's bytes, time and error are, and which layers to keep in float."""

from html import escape

import ipywidgets as w

from workbench.bench import Bench
from workbench.core import Layer
from workbench.core.card import megabytes
from workbench.ui.activity import Activity
from workbench.ui.controls import Controls
from workbench.ui.widgets import Table, hint, show, styled
from workbench.workspace import Run

ABOUT = "Error is how far the output moves if this layer alone is quantized. Ticked layers stay in float next run."


class Layers(w.VBox):
    def __init__(self, bench: Bench, activity: Activity, controls: Controls) -> None:
        self._bench = bench
        self._activity = activity
        self._controls = controls
        self._run: Run | None = None
        self._found: dict[str, list[Layer]] = {}
        tooltip = "Profile it, and quantize one layer at a time"
        self.analyse = activity.button("Analyse this run", tooltip, self._analyse)
        self.about = hint()
        self.plot = styled(w.HTML(), "plot")
        self.table = Table(columns=["Layer", "Size", "Time", "Error"], tick_label="Float")
        self.table.observe(lambda _: self._draw(), "current")
        self._ticks: dict[str, list[str]] = {}
        """For each model by name, the layers that are to stay in float."""
        self.table.observe(lambda _: self._tick(), "ticked")
        super().__init__([self.plot, self.about, w.HBox([self.analyse]), self.table])

    def follow_model(self) -> None:
        """Give the next run the ticks that belong to the model that is chosen on the left."""
        self._controls.keep_float = tuple(self._ticks.get(self._bench.model_name, ()))

    def _tick(self) -> None:
        if self._run:
            self._ticks[self._run.job.model.name] = self.table.ticked
            self.follow_model()

    def enter(self, runs: list[Run], current: Run | None) -> None:
        earlier = self._run
        run = current if current and current.ok else None
        self._run = run
        if run and (not earlier or run.id != earlier.id):
            self.table.ticked = list(run.recipe.keep_float)
            self._tick()
        layers = self._found.get(run.id, []) if run else []
        show(self.analyse, run and not layers)
        show(self.table, layers)
        widths = f" The hidden widths are {', '.join(map(str, run.widths))}." if run and run.widths else ""
        twin = " The layers are measured as ONNX." if run and run.recipe.target != "onnx" else ""
        self.about.value = escape(ABOUT + twin + widths) if run else "Make a run to see its layers."
        roots = {layer.name.partition(".")[0] for layer in layers if "." in layer.name}
        root = f"{roots.pop()}." if len(roots) == 1 else ""  # the model's own name tells nothing
        self.table.rows = [
            [x.name, x.name.removeprefix(root), megabytes(x.size_bytes), f"{x.time_ms:.2f} ms", f"{x.error:.2f} %"]
            for x in layers
        ]
        self.table.current = next((layer.name for layer in layers if layer.weights), "")
        self._draw()

    def _draw(self) -> None:
        from workbench.ui.plots import layer_view

        run = self._run
        chosen = [layer for layer in self._found.get(run.id if run else "", []) if layer.name == self.table.current]
        self.plot.value = layer_view(run, chosen[0] if chosen else None) if run else ""

    def _analyse(self) -> None:
        run = self._run
        if run:
            self._found[run.id] = self._bench.layers(run, progress=self._activity.progress)
            self.enter([], self._run)
