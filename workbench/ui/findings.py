"""A run's findings, each with a button for every repair that it offers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as w

from workbench.card import finding_html, traceback_html, worst_first
from workbench.run import Repair, Run
from workbench.ui.widgets import button

Apply = Callable[[Run, Repair], None]
ROUTINE = ("fusion", "batch-dependent")
"""Nearly every run has these notes."""


class Findings(w.VBox):
    children: Any

    def __init__(self, apply: Apply) -> None:
        self._apply = apply
        super().__init__()
        self.add_class("wb-findings")

    def fill(self, run: Run | None, routine: bool = True) -> None:
        rows: list[w.Widget] = []
        for finding in worst_first(run.findings) if run else ():
            assert run
            if not routine and finding.severity == "info" and finding.code in ROUTINE:
                continue
            rows.append(w.HTML(finding_html(finding)))
            for repair in finding.repairs:
                label = f"Apply: {repair.label.partition(';')[0]}"
                rows.append(button(label, "Make the run again with this change", partial(self._apply, run, repair)))
        earlier, self.children = self.children, [*rows, w.HTML(traceback_html(run))] if run else []
        for widget in earlier:
            widget.close()
