"""The graph, the plot, the lists and the chosen layer of a trace. They are one widget, so choosing needs no kernel."""

import filecmp
import math
from pathlib import Path
from typing import Any

import anywidget
import traitlets as t

from workbench.core.card import finding_html, worst_first
from workbench.core.traces import TraceRecord
from workbench.tracing import Trace
from workbench.ui.links import publish
from workbench.ui.widgets import FRONT, script

PARTS = ("trace_common", "trace_graph", "trace_depth", "trace_lists", "trace_histograms", "trace_layer", "trace")


class TraceExplorer(anywidget.AnyWidget):
    """A click on a changed row sends `{"row": index}`."""

    _esm = script("netron_frame", *PARTS)
    _css = (FRONT / "trace.css").read_text(encoding="utf-8")
    trace: Any = t.Dict().tag(sync=True)
    link = t.Unicode().tag(sync=True)
    path = t.Unicode().tag(sync=True)
    selected = t.Unicode().tag(sync=True)
    """The name of the chosen layer."""
    measure = t.Enum(["added", "built_up", "harm"], "added").tag(sync=True)
    """The field of a layer that colours its nodes."""
    busy = t.Bool().tag(sync=True)

    def show(self, trace: Trace, row: int | None) -> None:
        """Show a trace with its first suspect chosen. `row` is the one of its changes that it traced, if any."""
        with self.hold_sync():
            if not self._already_draws(trace.outline):
                self.path = str(trace.outline)
                self.link = publish(trace.outline)
            self.trace = _for_browser(trace) | {"row": row}
            self.selected = _first_to_look_at(trace)

    def _already_draws(self, outline: Path) -> bool:
        """Netron takes seconds to lay out a large graph, and the trace of one row has the same graph as the whole."""
        drawn = Path(self.path)
        return drawn.is_file() and outline.is_file() and filecmp.cmp(drawn, outline, shallow=False)


def _first_to_look_at(trace: TraceRecord) -> str:
    if trace.suspects:
        return trace.suspects[0].name
    return max(trace.layers, key=lambda layer: layer.added).name if trace.layers else ""


def _for_browser(trace: TraceRecord) -> dict[str, Any]:
    # A subgraph that the runtime fails on is a suspect and no layer. It can be chosen, but has no place in the plot.
    names = {layer.name for layer in trace.layers}
    subgraphs = [suspect for suspect in trace.suspects if suspect.name not in names]
    return {
        "layers": [_finite(layer.model_dump()) for layer in (*trace.layers, *subgraphs)],
        "depth": len(trace.layers),
        "suspects": [layer.name for layer in trace.suspects],
        "changes": [change.model_dump() for change in trace.changes],
        "changed": trace.quality.changed if trace.quality else None,
        "unpaired": list(trace.unpaired),
        "findings_html": [finding_html(finding) for finding in worst_first(trace.findings)],
    }


def _finite(value: Any) -> Any:
    """Replace NaN and infinity with None. A broken model gives them, and JSON cannot carry them."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
