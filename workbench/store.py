"""The workspace: runs as versioned JSON beside their files, and the examples that they were made with."""

import hashlib
import json
import os
import shutil
import uuid
from pathlib import Path

from filelock import FileLock

from workbench.cache import Cache
from workbench.errors import WorkbenchError
from workbench.run import Rows, Run
from workbench.tasks.examples import SUFFIX, Examples

FORMAT = 1


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().resolve()
        if self.folder.is_file():
            raise WorkbenchError(f"The workspace {folder} is a file. Give a folder, or a name that is still free.")
        # Named so that trimming cannot meet a user's own "cache" folder.
        self.cache = Cache(self.folder / "stage-cache")
        self._runs = self.folder / "runs"

    def lock(self) -> FileLock:
        """One job at a time: two would race for the cache and spoil each other's timings."""
        return FileLock(self.folder / ".lock")

    def runs(self) -> list[Run]:
        """Every run that can be read, oldest first. The others are left on disk."""
        runs = [self.get(path.parent.name) for path in self._runs.glob("[!.]*/run.json")]
        return sorted(filter(None, runs), key=lambda run: run.created)

    def get(self, run_id: str) -> Run | None:
        folder = self._runs / run_id
        try:
            stored = json.loads((folder / "run.json").read_bytes())
            return Run(**stored["run"], folder=folder) if stored["format"] == FORMAT else None
        except (OSError, ValueError, KeyError, TypeError, WorkbenchError):
            return None

    def add(self, run: Run, files: list[Path]) -> Run:
        """Copy the files in, then rename the folder into place, so that no half-written run shows as done."""
        partial, folder = self._runs / ".partial", self._runs / run.id
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        try:
            for path in files:
                shutil.copyfile(path, partial / path.name)
            write_atomically(partial / "run.json", f'{{"format": {FORMAT}, "run": {run.model_dump_json()}}}'.encode())
            shutil.rmtree(folder, ignore_errors=True)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return run.model_copy(update={"folder": folder})

    def delete(self, run: Run) -> None:
        (self._runs / run.id / "run.json").unlink(missing_ok=True)
        shutil.rmtree(self._runs / run.id, ignore_errors=True)

    def keep(self, name: str, examples: Examples, part: str | None = None) -> Rows:
        content = examples.model_dump_json().encode()
        digest = hashlib.sha256(content).hexdigest()[:20]
        rows = Rows(
            name=name, digest=digest, count=len(examples.texts), labelled=examples.labels is not None, part=part
        )
        if not self.path_of(rows).exists():
            write_atomically(self.path_of(rows), content)
        return rows

    def path_of(self, rows: Rows) -> Path:
        return self.folder / "examples" / f"{rows.digest}{SUFFIX}"
