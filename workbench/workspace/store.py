"""The workspace: runs as versioned JSON beside their files, and the examples that they were made with."""

import json
import os
import re
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from workbench.core import Cancelled, ExamplesFile, Finding, Listener, Rows, WorkbenchError
from workbench.core.files import checksum
from workbench.engine import WORKERS, presence
from workbench.engine.cache import Cache, disk_use
from workbench.engine.stages import StageRunner
from workbench.workspace.paths import last_part
from workbench.workspace.run import Run
from workbench.workspace.unreadable import damaged_run, newer_run

FORMAT = 1
RUN_ID = re.compile(r"[0-9a-f]{12}")
MEASURED = ".measured.json"
"""The file in a run's folder that holds the measurements of its layers."""
OLD_ATTENTION_RUNTIME = "1.22"
MAX_DELETED = 20
"""How many deleted runs can be brought back."""
FOLDERS = {
    "runs": ("runs",),
    "cache": ("stage-cache", "stage-downloads", "deleted-runs"),
    "data": ("examples", "uploads"),
}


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
        self.downloads = self.folder / "stage-downloads"
        self._runs = self.folder / "runs"
        self._deleted = self.folder / "deleted-runs"

    @contextmanager
    def session(
        self, threads: int, cancel: threading.Event, listener: Listener, *, background: bool = False
    ) -> Iterator["Session"]:
        """Hold the workspace and the workers. Two jobs at once would race for the cache and spoil their timings.

        Unless it is in the `background` itself, the job makes all background work on this machine stand aside.
        """

        def wait() -> None:
            listener("Waiting for another job", None)
            if cancel.is_set():
                raise Cancelled("Cancelled.")

        with nullcontext() if background else presence.announced(), WORKERS.held(threads, wait), ExitStack() as cleanup:
            lock = FileLock(self.folder / ".lock", is_singleton=True)
            while True:
                with suppress(Timeout):
                    lock.acquire(timeout=0.2)
                    break
                wait()
            cleanup.callback(lock.release)
            cleanup.callback(self.cache.trim)  # this runs first, while the lock is still held
            yield Session(self.cache, cancel, listener, self)

    def runs(self) -> list[Run]:
        """Return every run, oldest first. One that cannot be read is a failed run that gives the cause."""
        numbered = self._numbered(self._read_all())
        runs = [run for run in numbered if not run.unreadable]
        for run in numbered:
            if run.unreadable:  # its age is unknown, so its number gives its place
                runs.insert(sum(other.number < run.number for other in runs), run)
        return runs

    def get(self, run_id: str) -> Run | None:
        folder = self._runs / run_id
        return self._numbered([_read(folder)])[0] if folder.is_dir() else None

    def _read_all(self) -> list[Run]:
        folders = self._runs.glob("[!.]*/")
        runs = [_read(folder) for folder in folders if RUN_ID.fullmatch(folder.name) or (folder / "run.json").exists()]
        return sorted(runs, key=lambda run: run.created.timestamp())

    def _numbered(self, runs: list[Run]) -> list[Run]:
        """Return the runs with their numbers. A run gets the next one when it is first seen, and none is used twice."""
        file = self.folder / "numbers.json"

        def known() -> list[str]:
            with suppress(OSError, ValueError):
                return [str(run_id) for run_id in json.loads(file.read_bytes())]
            return []

        ids = known()
        if not {run.id for run in runs} <= set(ids):
            new = [run.id for run in self._read_all()]
            with suppress(OSError), FileLock(self.folder / ".numbers.lock"):  # the workspace may be read-only
                ids = list(dict.fromkeys(known() + new))
                write_atomically(file, json.dumps(ids).encode())
            ids = list(dict.fromkeys(ids + new + [run.id for run in runs]))
        return [run.replace(number=ids.index(run.id) + 1) for run in runs]

    def add(self, run: Run, files: Sequence[Path]) -> Run:
        """Copy the files in, then rename the folder into place, so that no half-written run shows as done."""
        partial = self._runs / ".partial"
        folder = self._runs / run.id
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            for path in files:
                shutil.copyfile(path, partial / path.name)
            copies = [path for path in partial.iterdir() if path.name[0] != "."]
            sizes, checksums = ({x.name: measure(x) for x in copies} for measure in (os.path.getsize, checksum))
            run = run.replace(files=sizes, checksums=checksums)
            _write_record(run, partial)
            shutil.rmtree(folder, ignore_errors=True)
            partial.rename(folder)
        except OSError as error:
            raise WorkbenchError(f"The run could not be stored: {error}. Free some space in {self.folder}.") from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return self._numbered([run.replace(folder=folder, sources=())])[0]

    def update(self, run: Run) -> Run:
        """Store a changed record of a run whose files stay as they are."""
        _write_record(run, run.folder)
        return run

    def delete(self, run: Run) -> None:
        """Move a run out of the list. Its files stay until the cache is cleared, or many more have been deleted."""
        if (self._runs / run.id).exists():
            self._deleted.mkdir(exist_ok=True)
            shutil.rmtree(self._deleted / run.id, ignore_errors=True)
            os.utime((self._runs / run.id).rename(self._deleted / run.id))
            for old in sorted(self._deleted.iterdir(), key=lambda path: -path.stat().st_mtime)[MAX_DELETED:]:
                shutil.rmtree(old, ignore_errors=True)

    def deleted(self) -> list[Run]:
        """Return the runs that can be brought back, the one that was deleted last at the end."""
        folders = sorted(self._deleted.glob("*/"), key=lambda folder: folder.stat().st_mtime_ns)
        return self._numbered([_read(folder) for folder in folders if not (self._runs / folder.name).exists()])

    def restore(self, run: Run) -> Run:
        if (self._deleted / run.id).exists() and not (self._runs / run.id).exists():
            (self._deleted / run.id).rename(self._runs / run.id)
        restored = self.get(run.id)
        if restored:
            return restored
        raise WorkbenchError("This run's files were removed with the cache. Run its recipe again.")

    def path_of(self, rows: Rows) -> Path:
        return rows.path(self.folder)

    def disk_use(self) -> dict[str, int]:
        return {kind: sum(disk_use(self.folder / name) for name in names) for kind, names in FOLDERS.items()}

    def clear_cache(self) -> None:
        self.cache.clear()
        shutil.rmtree(self._runs / ".partial", ignore_errors=True)
        shutil.rmtree(self.downloads, ignore_errors=True)
        shutil.rmtree(self._deleted, ignore_errors=True)


@dataclass
class Session(StageRunner):
    """A stage runner that holds a workspace."""

    store: Store
    on_result: Callable[[Run], object] = id
    """It is given the run in progress each time that more of it is known."""
    metric: Callable[..., float] | None = None
    """The user's own metric, if there is one."""

    def within(self, title: str) -> "Session":
        """Return the same session, with this title before every report of progress."""
        return replace(self, listener=lambda stage, fraction: self.listener(f"{title}. {stage}", fraction))

    def file_of(self, rows: Rows) -> ExamplesFile:
        """Return the file of these rows, or ask for the data if the workspace lacks them."""
        path = self.store.path_of(rows)
        if not path.exists():
            raise WorkbenchError(
                f"This needs the rows of {last_part(rows.name)}, which are not in this workspace. An archive leaves "
                "them out unless it is saved with data=True. Give the same data as data= or in the Data box, "
                "with the same columns, labels and calibration data, and try again."
            )
        return ExamplesFile(path=path)


def record_of(run: Run) -> bytes:
    """Return the content of a run's run.json."""
    return f'{{"format": {FORMAT}, "run": {run.model_dump_json()}}}'.encode()


def _write_record(run: Run, folder: Path) -> None:
    write_atomically(folder / "run.json", record_of(run))


def _read(folder: Path) -> Run:
    try:
        stored = json.loads((folder / "run.json").read_bytes())
        if stored["format"] > FORMAT:
            return newer_run(folder)
        run = Run(**stored["run"], folder=folder)
        if run.id != folder.name:
            raise ValueError("The record is that of another run.")
        return _check_files(run)
    except (OSError, ValueError, KeyError, TypeError, WorkbenchError) as error:
        return damaged_run(folder, error)


def _check_files(run: Run) -> Run:
    """Return the run with a finding if a file is damaged, or if it has the attention of the first release."""
    path = run.damaged_file()
    if path:
        message = "A file of this stored run is missing, or its content has changed."
        damage = Finding.error("truncated-file", message, "Run its recipe again.", str(path))
        return run.replace(findings=(damage, *run.findings), stage="Opening the run")
    if "MultiHeadAttention" in run.operators and run.oldest_runtime in (None, OLD_ATTENTION_RUNTIME):
        message = (
            f"This file's attention gives wrong answers for padded batches before ONNX Runtime {OLD_ATTENTION_RUNTIME}."
        )
        fix = "Run its recipe again: the new file is right from 1.19 on."
        return run.replace(oldest_runtime=OLD_ATTENTION_RUNTIME).with_findings(
            Finding.warning("version-unsupported", message, fix)
        )
    return run
