"""The Doctor tab: the chosen run's findings, and a look at any file, folder or error text."""

from html import escape

import ipywidgets as w

from workbench.card import finding_html, findings_html
from workbench.diagnosis import HEALTHY, diagnose
from workbench.run import Run
from workbench.ui.activity import Activity
from workbench.ui.widgets import button, heading, hint


class Doctor(w.VBox):
    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self.subject = w.Textarea(placeholder="A path, or the text of an error", rows=3, layout={"flex": "1"})
        self.examine = button("Diagnose", "Look for the cause", self._examine)
        self.verdict, self.title, self.findings = w.HTML(), heading(""), w.HTML()
        about = hint("An ONNX, safetensors, TorchScript or .pt2 file, or a model folder. No code in it is run.")
        super().__init__([w.HBox([self.subject, self.examine]), about, self.verdict, self.title, self.findings])

    def enter(self, runs: dict[int, Run], current: Run | None) -> None:
        self.title.value = escape(f"Findings of {current.recipe.label}") if current else ""
        self.findings.value = (findings_html(current) or HEALTHY) if current else ""

    def _examine(self) -> None:
        def work() -> None:
            self.verdict.value = ""
            self._activity.progress("Examining", None)
            findings = diagnose(self.subject.value, cancel=self._activity.cancelled)
            self.verdict.value = "".join(map(finding_html, findings)) or HEALTHY

        self._activity.start(work)
