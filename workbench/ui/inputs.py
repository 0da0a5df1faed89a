"""The Model panel: which model, which data, and how to time it."""

import tempfile
from pathlib import Path
from typing import Any

import ipywidgets as w

from workbench import machine
from workbench.bench import Workbench
from workbench.jobs import DEFAULT_MODEL, LIMITS
from workbench.tasks.table import MAX_BYTES
from workbench.ui.activity import Activity
from workbench.ui.widgets import Upload, heading, hint, show

LIVE = "<module>"
MODELS = {
    "DistilBERT (268 MB)": DEFAULT_MODEL,
    "MiniLM NLI (328 MB)": "cross-encoder/nli-MiniLM2-L6-H768",
    "BERT, 5 stars (669 MB)": "nlptown/bert-base-multilingual-uncased-sentiment",
}


class FileField(w.HBox):
    """A path to type, or a file to upload into the workspace."""

    def __init__(self, label: str, value: object, uploads: Path, activity: Activity) -> None:
        self.path = w.Text(str(value or ""), description=label, placeholder="bundled sample")
        self.upload = Upload(limit=MAX_BYTES, hint="A CSV, TSV or text file")
        self.upload.on_msg(self._receive)
        self._uploads, self._activity = uploads, activity
        super().__init__([self.path, self.upload])

    def _receive(self, _: Any, about: dict[str, Any], pieces: list[bytes]) -> None:
        if about["size"] > MAX_BYTES:
            return self._activity.complain(f"{about['name']} is larger than {MAX_BYTES // 10**6} MB. Give a sample.")
        try:
            if about["start"] == 0:
                self._uploads.mkdir(parents=True, exist_ok=True)
                self._target = Path(tempfile.mkdtemp(dir=self._uploads)) / Path(about["name"]).name
            with self._target.open("ab") as file:
                file.write(pieces[0])
                if file.tell() == about["size"]:
                    self.path.value = str(self._target)
        except OSError as error:
            self._activity.complain(f"The upload could not be stored: {error}.")


class Inputs(w.VBox):
    def __init__(self, bench: Workbench, activity: Activity) -> None:
        self._settings = settings = bench.settings
        self._live = None if isinstance(settings.model, str) else (settings.model, settings.example_inputs)
        models = ({f"Your {type(settings.model).__name__}": LIVE} if self._live else {}) | MODELS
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
        self.advanced = [
            self.calibration,
            hint("Text that pruning and INT8 are fitted on. No labels needed."),
            self.batch_size,
            self.length,
            self.threads,
            hint("The setting to time at. Length 0 is the data's median."),
        ]
        about = hint("Texts and labels to score on. Empty is a model-labelled sample of reviews.")
        super().__init__([heading("Model"), self.model, self.other, self.data, about])
        for control in (self.model, self.other, self.data.path, self.calibration.path, *self.advanced[2:5]):
            control.observe(self._apply, "value")

    def _apply(self, _: Any) -> None:
        settings = self._settings
        # Windows' "Copy as path" puts quotes around a path.
        name = self.model.value or self.other.value.strip(' "')
        settings.model, settings.example_inputs = self._live if self._live and name == LIVE else (name, None)
        settings.data = self.data.path.value.strip(' "') or None
        settings.calibration = self.calibration.path.value.strip(' "') or None
        settings.batch_size, settings.threads = self.batch_size.value, self.threads.value
        settings.length = self.length.value or None
