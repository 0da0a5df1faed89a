"""The Doctor tab: the chosen run's findings, and a look at any file, folder or error text."""

from html import escape

import ipywidgets as w

from workbench.card import finding_html, worst_first
from workbench.diagnosis import HEALTHY, diagnose
from workbench.run import Run
from workbench.ui.activity import Activity
from workbench.ui.findings import Apply, Findings
from workbench.ui.widgets import button, heading, hint


class Doctor(w.VBox):
    def __init__(self, activity: Activity, apply: Apply) -> None:
        self._activity = activity
        self.subject = w.Textarea(placeholder="A path, or the text of an error", rows=2, layout={"flex": "1"})
        self.examine = button("Diagnose", "Look for the cause", self._examine)
        self.original = w.Text(description="Original", placeholder="Optional: a Hub name or folder to compare with")
        self.trust = w.Checkbox(description="I trust this file: load it", indent=False)
        self.subject.observe(lambda _: setattr(self.trust, "value", False), "value")
        self.verdict, self.title, self.findings = w.HTML(), heading(""), Findings(apply)
        about = hint(
            "An ONNX, safetensors, TorchScript or .pt2 file, or a model folder. "
            "Loading TorchScript or .pt2 can run code, so those are only inspected unless you trust them."
        )
        rows = [w.HBox([self.subject, self.examine]), w.HBox([self.original, self.trust]), about]
        super().__init__([*rows, self.verdict, self.title, self.findings])

    def enter(self, runs: dict[int, Run], current: Run | None) -> None:
        self.title.value = (
            escape(f"Findings of {current.recipe.label}{'' if current.findings else ': none'}") if current else ""
        )
        self.findings.fill(current)

    def _examine(self) -> None:
        def work() -> None:
            self.verdict.value = ""
            self._activity.progress("Examining", None)
            original = self.original.value.strip(' "') or None
            findings = diagnose(
                self.subject.value, original=original, trust=self.trust.value, cancel=self._activity.cancelled
            )
            self.verdict.value = "".join(map(finding_html, worst_first(findings))) or HEALTHY

        self._activity.start(work)
