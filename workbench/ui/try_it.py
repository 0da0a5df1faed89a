"""The Try it tab: one typed text through both models, and the examples whose answer changed."""

from html import escape

import ipywidgets as w

from workbench.bench import Workbench
from workbench.run import Run
from workbench.ui.activity import Activity
from workbench.ui.widgets import button, heading, hint, html_table, styled

SHOWN_LABELS = 5


class TryIt(w.VBox):
    def __init__(self, bench: Workbench, activity: Activity) -> None:
        self._bench, self._activity = bench, activity
        self._run: Run | None = None
        self.text = w.Text(placeholder="Type a sentence and press Enter", continuous_update=False)
        self.pair = w.Text(placeholder="A second one, for a model that reads pairs", continuous_update=False)
        self.pair.observe(lambda _: self._ask(), "value")
        self.text.observe(lambda _: self._ask(), "value")
        self.ask = button("Ask both", "Give the sentence to the original and to this run", self._ask)
        self.about, self.answers, self.title, self.changes = hint(), w.HTML(), heading(""), w.HTML()
        changes = styled(w.VBox([self.changes]), "scroll")
        super().__init__([w.HBox([self.text, self.pair, self.ask]), self.about, self.answers, self.title, changes])

    def enter(self, runs: dict[int, Run], current: Run | None) -> None:
        run = current if current and current.ok and current.job.task != "module" else None
        if run != self._run:
            self.answers.value = ""
        self._run = run
        self.text.disabled = self.pair.disabled = run is None
        self.title.value = self.changes.value = ""
        if run is None or run.quality is None:
            self.about.value = "Make a run of a model that reads text, or choose one that worked under Results."
            return
        self.about.value = escape(f"The original beside {run.recipe.label}. The first answer loads both.")
        if run.quality.metric == "output match":
            return
        count = round(run.quality.rows * (100 - run.quality.agreement) / 100)
        listed = f"; the first {len(run.changes)} are listed" if count > len(run.changes) else ""
        self.title.value = f"{count:,} of {run.quality.rows:,} answers changed{listed}"
        rows = [[change.text, change.label or "", change.original, change.answer] for change in run.changes]
        self.changes.value = html_table(["Text", "Label", "Original", "This run"], rows) if rows else ""

    def _ask(self) -> None:
        def question() -> tuple[Run | None, str, str]:
            return self._run, self.text.value, self.pair.value

        def work() -> None:
            asked = None
            while asked != question():  # the first answer takes seconds, in which the question may change
                run, text, pair = asked = question()
                self.answers.value = ""
                if run and text.strip():
                    answers = self._bench.predict(run, text, pair, progress=self._activity.progress)
                    self.answers.value = _side_by_side(answers)

        self.answers.value = ""
        self._activity.start(work)


def _side_by_side(answers: dict[str, dict[str, float]]) -> str:
    original, run = answers["original"], answers["run"]
    labels = sorted(original, key=lambda label: -max(original[label], run[label]))[:SHOWN_LABELS]
    rows = "".join(
        f"<tr><td>{escape(label)}</td>"
        + "".join(f'<td><meter value="{side[label]}"></meter> {side[label]:.1%}</td>' for side in (original, run))
        + "</tr>"
        for label in labels
    )
    return f"<table><tr><th>Label</th><th>Original</th><th>This run</th></tr>{rows}</table>"
