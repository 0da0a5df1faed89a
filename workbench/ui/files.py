"""The control by which a file is given."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets as w

from workbench.data import MAX_BYTES, is_path, name_of
from workbench.ui.activity import Activity
from workbench.ui.widgets import Upload

DATA = MAX_BYTES, "CSV, TSV, JSON, Parquet, xlsx or text", "Give a sample of it."
"""A kind of file: the most bytes to upload, what it is, and what to do with a larger one."""


class FileField(w.HBox):
    """A path to type, or a file to upload into the workspace."""

    def __init__(
        self, label: str, value: object, uploads: Path, activity: Activity, kind: tuple[int, str, str] = DATA
    ) -> None:
        self._given, (limit, about, self._instead) = value, kind
        self.on_upload: Callable[[], Any] = str
        self.path = w.Text("" if value is None else name_of(value), description=label, placeholder="bundled sample")
        self.upload = Upload(limit=limit, hint=about)
        self.upload.on_msg(self._receive)
        self._uploads, self._activity = uploads, activity
        super().__init__([self.path, self.upload])

    @property
    def value(self) -> Any:
        """Windows' "Copy as path" puts quotes around a path."""
        in_memory = not is_path(self._given) and self.path.value == name_of(self._given)
        return self._given if in_memory else self.path.value.strip(' "') or None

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
                self.path.value = str(self._target)
                self.on_upload()
        except OSError as error:
            self._activity.complain(f"The upload could not be stored: {error}.")
