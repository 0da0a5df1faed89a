"""The Model panel: which model, which data, and how to time it."""

from typing import Any

import ipywidgets as w

from workbench.bench import Bench
from workbench.doctor import memory
from workbench.engine import machine
from workbench.pipeline.settings import DEFAULT_MODEL, LIMITS
from workbench.tasks import TASKS, task_name
from workbench.ui.activity import Activity
from workbench.ui.files import FileField
from workbench.ui.widgets import heading, hint, show

LIVE = "<module>"
MODELS = {
    "Sentiment": (DEFAULT_MODEL, 268),
    "Embeddings": ("sentence-transformers/all-MiniLM-L6-v2", 91),
    "Reranking": ("cross-encoder/ms-marco-MiniLM-L6-v2", 91),
    "Questions": ("distilbert/distilbert-base-cased-distilled-squad", 261),
    "Entities": ("dslim/bert-base-NER", 431),
    "Fill-mask": ("distilbert/distilbert-base-uncased", 268),
    "Next word": ("distilbert/distilgpt2", 328),
}
"""With the megabytes of their float32 weights."""


def listed_models() -> dict[str, str]:
    limit = machine.memory()
    return {
        f"{'Too large here: ' * (memory.needed(size * 1e6) > limit)}{use}, {size} MB: {name.partition('/')[2]}": name
        for use, (name, size) in MODELS.items()
    }


class Inputs(w.VBox):
    def __init__(self, bench: Bench, activity: Activity) -> None:
        self._settings = settings = bench.settings
        self._live = None if isinstance(settings.model, str) else (settings.model, settings.example_inputs)
        models = ({f"Your {type(settings.model).__name__}": LIVE} if self._live else {}) | listed_models()
        name = LIVE if self._live else settings.model
        listed = name in models.values()
        options = [*models.items(), ("Another model\u2026", "")]
        self.model = w.Dropdown(options=options, value=name if listed else "", description="Model")
        self.other = w.Text("" if listed else name, description="Name", placeholder="Hub name, folder or .onnx")
        self.model.observe(lambda _: show(self.other, not self.model.value), "value")
        show(self.other, not listed)
        uploads = bench.store.folder / "uploads"
        self.data = FileField("Data", settings.data, uploads, activity)
        self.calibration = FileField("Calibration", settings.calibration, uploads, activity)

        def number(label: str, name: str, least: int, value: int) -> w.BoundedIntText:
            return w.BoundedIntText(value, min=least, max=LIMITS[name], description=label)

        self.batch_size = number("Batch size", "batch_size", 1, settings.batch_size)
        self.length = number("Length", "length", 0, settings.length or 0)
        self.threads = number("Threads", "threads", 1, settings.threads or machine.cpu_count())
        tasks = [("from the model", ""), *((name, name) for name in TASKS if TASKS[name].reads_data)]
        self.task = w.Dropdown(
            options=tasks, value=task_name(settings.task) if settings.task else "", description="Task"
        )
        self.tokenizer = w.Text(str(settings.tokenizer or ""), description="Tokenizer", placeholder="the model's own")
        self.advanced = [
            self.task,
            self.tokenizer,
            self.calibration,
            hint("Text that pruning and INT8 are fitted on. No labels needed."),
            self.batch_size,
            self.length,
            self.threads,
            hint("The setting to time at. Length 0 is the data's median."),
        ]
        about = hint("To score on. The sample is model-labelled.")
        super().__init__([heading("Model"), self.model, self.other, self.data, about])
        named = (self.model, self.other, self.data.path, self.calibration.path, self.task, self.tokenizer)
        for control in (*named, self.batch_size, self.length, self.threads):
            control.observe(self._apply, "value")

    def _apply(self, _: Any) -> None:
        settings = self._settings
        name = self.model.value or self.other.value.strip(' "')
        settings.model, settings.example_inputs = self._live if self._live and name == LIVE else (name, None)
        settings.data, settings.calibration = self.data.value, self.calibration.value
        settings.task, settings.tokenizer = self.task.value or None, self.tokenizer.value.strip(' "') or None
        settings.batch_size, settings.threads = self.batch_size.value, self.threads.value
        settings.length = self.length.value or None
