"""The Model panel: which model, which data, and how to time it."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import ipywidgets as w
import traitlets

from workbench.bench import Bench
from workbench.core import WorkbenchError
from workbench.data import MAX_BYTES, is_path, name_of
from workbench.doctor.memory import needed
from workbench.engine import machine, memory
from workbench.pipeline.settings import DEFAULT_MODEL, LIMITS
from workbench.tasks import TASKS, task_named
from workbench.ui.activity import Activity
from workbench.ui.remembering import RememberedSettings, forget_reading
from workbench.ui.widgets import Upload, heading, hint, on_change, show

LIVE = "<module>"
MODELS = {
    "Sentiment": (DEFAULT_MODEL, 268),
    "Embeddings": ("sentence-transformers/all-MiniLM-L6-v2", 91),
    "Reranking": ("cross-encoder/ms-marco-MiniLM-L6-v2", 91),
    "Questions": ("distilbert/distilbert-base-cased-distilled-squad", 261),
    "Entities": ("dslim/bert-base-NER", 431),
    "Fill-mask": ("distilbert/distilbert-base-uncased", 268),
    "Next word": ("distilbert/distilgpt2", 328),
    "Chat": ("HuggingFaceTB/SmolLM2-135M-Instruct", 538),
    "Pictures": ("microsoft/resnet-50", 102),
    "Picture embeddings": ("facebook/dinov2-small", 88),
    "Translation": ("google-t5/t5-small", 242),
    "Speech": ("openai/whisper-tiny", 151),
    "Picture search": ("google/siglip-base-patch16-224", 813),
}
"""The models on offer, by use, each with the megabytes of its float32 weights."""
KINDS = {"Next word": "writes", "Chat": "writes", "Pictures": "pictures", "Picture embeddings": "pictures"}
KINDS |= {"Translation": "answers", "Picture search": "pictures"}
FileKind = tuple[int, str, str]
"""The most bytes to upload, what the file is, and what to do with a larger one."""
DATA = MAX_BYTES, "CSV, TSV, JSON, Parquet, xlsx, text, or a folder as a zip", "Give a sample of it, or type its path."


class FileField(w.HBox):
    """A path to type, or a file to upload into the workspace."""

    edits = traitlets.Int()
    """It counts the changes of `value`, which may be a table that cannot be compared."""

    def __init__(self, label: str, value: object, uploads: Path, activity: Activity, kind: FileKind = DATA) -> None:
        (limit, about, self._instead) = kind
        self.on_upload: Callable[[], Any] = str
        self.path = w.Text(description=label, placeholder="bundled sample")
        self.upload = Upload(limit=limit, hint=about)
        self.upload.on_msg(self._receive)
        self._uploads = uploads
        self._activity = activity
        self._given: object = None
        self._shown = ""
        super().__init__([self.path, self.upload])
        self.value = value
        on_change(lambda: setattr(self, "edits", self.edits + 1), self.path)

    @property
    def value(self) -> Any:
        """What was given or uploaded, or else the path, without the quotes that Windows' "Copy as path" adds."""
        return self._given if self.path.value == self._shown else self.path.value.strip(' "') or None

    @value.setter
    def value(self, given: Any) -> None:
        is_upload = is_path(given) and Path(given).is_relative_to(self._uploads)
        self._given = given
        self._shown = "" if given is None else name_of(given)
        if is_upload:  # its folder would hide its name
            self._shown = f"{Path(given).name} (uploaded)"
        self.path.value = self._shown
        self.edits += 1

    def _receive(self, _: Any, about: dict[str, Any], pieces: list[bytes]) -> None:
        if about["size"] > self.upload.limit:
            return self._activity.complain(f"{about['name']} is over {self.upload.limit // 10**6} MB. {self._instead}")
        try:
            if about["start"] == 0:
                self._uploads.mkdir(parents=True, exist_ok=True)
                self._target = Path(tempfile.mkdtemp(dir=self._uploads)) / Path(about["name"]).name
            with self._target.open("ab") as file:
                file.write(pieces[0])
            if self._target.stat().st_size == about["size"]:
                self.value = str(self._target)
                self.on_upload()
        except OSError as error:
            self._activity.complain(f"The upload could not be stored: {error}.")


def listed_models() -> dict[str, str]:
    limit = memory.limit()
    listed = {}
    for use, (name, size) in MODELS.items():
        warning = "Too large here: " if needed(size * 1e6) > limit else ""
        listed[f"{warning}{use}, {size} MB: {name.partition('/')[2]}"] = name
    return listed


def listed_kind(model: object) -> str | None:
    """Return "writes", "answers", "pictures" or "text" for a listed model, which needs no download to tell."""
    return next((KINDS.get(use, "text") for use, (name, _) in MODELS.items() if name == model), None)


class Inputs(w.VBox):
    def __init__(self, bench: Bench, activity: Activity) -> None:
        settings = bench.settings
        self._settings = settings
        self._remembered = RememberedSettings(activity.screen.choices, settings)
        self._filling = False
        self.on_change: Callable[[bool], object] = bool
        """It is called after each change, and told whether the data will now be read differently."""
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
        self.calibration.path.placeholder = "from the data"

        def number(label: str, name: str, least: int, value: int) -> w.BoundedIntText:
            return w.BoundedIntText(value, min=least, max=LIMITS[name], description=label)

        self.batch_size = number("Batch size", "batch_size", 1, settings.batch_size)
        self.length = number("Length", "length", 0, settings.length or 0)
        self.threads = number("Threads", "threads", 1, settings.threads or machine.cpu_count())
        tasks = [("from the model", ""), *((name, name) for name in TASKS if TASKS[name].head.auto_class)]
        self.task = w.Dropdown(options=tasks, description="Task")
        self.tokenizer = w.Text(description="Tokenizer", placeholder="the model's own")
        self.prefix = w.Text(description="Prefix", placeholder="translate English to German:", continuous_update=False)
        self.prefix.tooltip = "It is put before every text."
        self.trust = w.Checkbox(settings.trust, description="Trust this model", indent=False)
        trusting = [self.trust, hint("Needed for a SetFit model, whose head can run code as it loads.")]
        fitting = [self.calibration, hint("Pruning and INT8 are fitted on this. It needs no labels.")]
        timing = [self.batch_size, self.length, self.threads]
        about_timing = hint("Latency is timed with these. Length 0 is the data's median.")
        self.advanced = [self.task, self.tokenizer, *trusting, *fitting, *timing, about_timing]
        about = hint("The file or folder that quality is scored on.")
        super().__init__([heading("Model"), self.model, self.other, self.prefix, self.data, about])
        self._fill()
        on_change(self._change_model, self.model, self.other)
        on_change(self._change_data, self.task)
        self.data.observe(lambda _: self._change_data(), "edits")
        self.calibration.observe(lambda _: self._apply(), "edits")
        on_change(self._apply, self.tokenizer, self.prefix, self.trust, *timing)

    def remember(self) -> None:
        self._remembered.store()

    def _fill(self) -> None:
        """Show the settings that belong to the model."""
        settings = self._settings
        self._filling = True
        self.data.value = settings.data
        self.calibration.value = settings.calibration
        self.tokenizer.value = str(settings.tokenizer or "")
        self.prefix.value = settings.prefix or ""
        self.trust.value = settings.trust
        with suppress(WorkbenchError, traitlets.TraitError):  # a task that is not on offer stays as Python gave it
            self.task.value = task_named(settings.task).name if settings.task else ""
        self._filling = False

    def _change_model(self) -> None:
        settings = self._settings
        name = self.model.value or self.other.value.strip(' "')
        model, settings.example_inputs = self._live if self._live and name == LIVE else (name, None)
        self._remembered.change_model(model)
        settings.trust = False  # trust is in one model
        self._fill()
        self._remembered.store(for_model=False)  # its name may be half typed
        self.on_change(True)

    def _change_data(self) -> None:
        if not self._filling:
            forget_reading(self._settings)
            self._settings.task = self.task.value or None
            self._apply(reads_differently=True)

    def _apply(self, reads_differently: bool = False) -> None:
        if self._filling:
            return
        settings = self._settings
        settings.data = self.data.value
        settings.calibration = self.calibration.value
        settings.tokenizer = self.tokenizer.value.strip(' "') or None
        settings.prefix = self.prefix.value or None
        settings.batch_size = self.batch_size.value
        settings.threads = None if self.threads.value == machine.cpu_count() else self.threads.value
        settings.trust = self.trust.value
        settings.length = self.length.value or None
        self.remember()
        self.on_change(reads_differently)
