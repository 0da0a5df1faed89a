"""A workspace's runs in one zip, to be opened in another."""

import json
import re
import shutil
import tempfile
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from workbench.core import Finding, Listener, Repair, WorkbenchError
from workbench.core.files import checksum
from workbench.core.run import LEFT_OUT
from workbench.workspace.packed_inputs import (
    MODEL_FILE,
    Members,
    ModelFolders,
    pack_model,
    pack_rows,
    unpack_model,
    unpack_rows,
    with_model,
)
from workbench.workspace.run import Run
from workbench.workspace.saved_folder import CASES, made_up_cases, own_files
from workbench.workspace.shared_files import shared_file
from workbench.workspace.shared_record import is_from_hub, is_private, shared
from workbench.workspace.store import MEASURED, Store, record_of

MARK = "workbench.json"
FORMATS = (1, 2, 3)
"""Format 2 may hold models, and runs without their weights. Format 3 may hold pictures and tensors, and runs without
their rows. An archive is written in the first format that holds it."""
MAX_BYTES = 20 * 10**9
MAX_UPLOAD_BYTES = 500 * 10**6
MEMBER = re.compile(
    rf"runs/[0-9a-f]{{12}}/\.?\w[\w.-]*|examples/[0-9a-f]{{20}}\.(examples\.json|zip)|models/[0-9a-f]+/{MODEL_FILE}"
)
WEIGHTS = re.compile(r"model\.(onnx|pt).*|weights\.npz")


@dataclass
class Packed:
    """A run as an archive holds it."""

    run: Run
    files: Members
    """Its own files, and those of its rows and its model, which other runs may have too."""
    has_rows: bool
    can_rebuild: bool
    """Whether all that it was made from will be at hand wherever the archive is opened."""
    stripped: bool = False

    def leave_weights_out(self) -> None:
        message = "This run's model file was left out of its archive, to keep that small. Its figures are all here."
        rebuild = Repair(label="Make the model again", changes={})
        note = Finding.info(LEFT_OUT, message, "Run its recipe again to get the file.", repairs=(rebuild,))
        for name in filter(WEIGHTS.fullmatch, self.run.files):
            self.files.pop(f"runs/{self.run.id}/{name}", None)
        kept = {name: size for name, size in self.run.files.items() if not WEIGHTS.fullmatch(name)}
        self.run = self.run.replace(files=kept).with_findings(note)
        self.stripped = True


class Packer:
    """Gathers what an archive holds of each run. Files that differ from the workspace's are written to `scratch`."""

    def __init__(self, store: Store, folders: ModelFolders, with_rows: bool, scratch: Path) -> None:
        self._store = store
        self._folders = folders
        self._with_rows = with_rows
        self._scratch = scratch
        self._rows: dict[str, Members] = {}
        self._models: dict[tuple[Path, str], tuple[str, Members]] = {}

    def pack(self, run: Run) -> Packed:
        model = run.job.model
        key = model.folder, model.fingerprint
        if key not in self._models:
            self._models[key] = pack_model(self._store, model, self._folders, self._scratch)
        fingerprint, model_files = self._models[key]
        row_files, has_rows = self._rows_of(run)
        record, run_files = self._own_files(run)
        record = with_model(shared(record, with_rows=self._with_rows), fingerprint=fingerprint)
        has_model = (bool(model_files) or is_from_hub(model)) and not model.tokenizer
        can_rebuild = run.ok and not (run.lacks_weights or run.mended) and has_model and has_rows
        return Packed(record, run_files | row_files | model_files, has_rows, can_rebuild)

    def _rows_of(self, run: Run) -> tuple[Members, bool]:
        """Return the files of the run's rows that may go into the archive, and whether those are all its rows."""
        files: Members = {}
        complete = True
        for rows in (run.job.data, run.job.data.undivided(), run.job.calibration):
            if is_private(rows) and not self._with_rows:
                complete = False
                continue
            if rows.digest not in self._rows:
                self._rows[rows.digest] = pack_rows(self._store, rows, self._scratch)
            files |= self._rows[rows.digest]
            complete = complete and bool(self._rows[rows.digest])
        return files, complete

    def _own_files(self, run: Run) -> tuple[Run, Members]:
        """Return the run's files as they may be shared, and its record with their sizes and checksums."""
        paths = own_files(run) if run.ok else []  # a damaged file cannot be looked through
        files = {path.name: shared_file(path, self._scratch) for path in paths}
        if run.holds_example and CASES in files and not self._with_rows:
            cases = made_up_cases(run, self._scratch)
            if cases:
                files[CASES] = cases
                run = run.replace(made_up_cases=True)
            else:
                del files[CASES]
        sizes = {name: path.stat().st_size for name, path in files.items()}
        checksums = {name: checksum(path) for name, path in files.items()}
        if (run.folder / MEASURED).is_file():
            files[MEASURED] = run.folder / MEASURED
        members = {f"runs/{run.id}/{name}": path for name, path in files.items()}
        return run.replace(files=sizes, checksums=checksums), members


def save(
    store: Store, path: Path, progress: Listener, folders: ModelFolders, *, weights: bool | None, with_rows: bool
) -> list[str]:
    """Write the runs to a zip, and return notes on what it lacks. `weights` is as in `save_results`.

    Only an earlier archive is replaced, once the new one is whole.
    """
    if path.exists() and not (zipfile.is_zipfile(path) and zipfile.Path(path, MARK).exists()):
        raise WorkbenchError(f"{path} is there already, and is no archive of results. Choose another name.")
    runs = store.runs()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
        packer = Packer(store, folders, with_rows, Path(scratch))
        packed = []
        for index, run in enumerate(runs):
            progress("Gathering the results", index / len(runs))
            if not run.unreadable:
                packed.append(packer.pack(run))
        if not weights:
            _make_room(packed, 0.9 * MAX_UPLOAD_BYTES if weights is None else 0)
        partial = Path(scratch, "partial")
        _write(packed, partial, progress)
        partial.replace(path)
    return _notes(runs, packed, with_rows)


def _members(packed: list[Packed]) -> Members:
    return {name: path for each in packed for name, path in each.files.items() if MEMBER.fullmatch(name)}


def _make_room(packed: list[Packed], limit: float) -> None:
    """Leave out the model files that can be made again, the largest first, until the archive is within the limit."""
    for each in sorted(packed, key=lambda each: -(each.run.size_bytes or 0)):
        if each.can_rebuild and sum(path.stat().st_size for path in _members(packed).values()) > limit:
            each.leave_weights_out()


def _write(packed: list[Packed], path: Path, progress: Listener) -> None:
    files = _members(packed)
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
        archive.writestr(MARK, json.dumps({"format": _format(packed)}))
        for each in packed:
            archive.writestr(f"runs/{each.run.id}/run.json", record_of(each.run))
        for index, name in enumerate(sorted(files)):
            progress("Packing the results", index / len(files))
            archive.write(files[name], name)


def _format(packed: list[Packed]) -> int:
    names = list(_members(packed))
    if not all(each.has_rows for each in packed) or any(name.endswith(".zip") for name in names):
        return 3
    if any(each.run.lacks_weights for each in packed) or any(name.startswith("models/") for name in names):
        return 2
    return 1


def _notes(runs: list[Run], packed: list[Packed], with_rows: bool) -> list[str]:
    notes = [
        f"The archive lacks run #{run.number}, which cannot be read because {run.unreadable}."
        for run in runs
        if run.unreadable
    ]
    stripped = sum(each.stripped for each in packed)
    if stripped:
        notes.append(
            f"To keep the archive small, it lacks the model files of {stripped} of its runs. Each of those "
            "keeps its figures, and offers to make its file again. save_results(weights=True) keeps every file."
        )
    without_rows = sum(not each.has_rows for each in packed)
    if with_rows and without_rows:
        notes.append(f"The archive lacks the rows of {without_rows} of its runs, because they are no longer at hand.")
    return notes


def open_into(store: Store, path: Path, trust: bool) -> list[Run]:
    """Add an archive's runs to the workspace and return them. A run that is already there stays as it is."""
    try:
        with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory(dir=store.folder, prefix=".") as folder:
            members = [entry for entry in archive.infolist() if MEMBER.fullmatch(entry.filename)]
            size = sum(entry.file_size for entry in archive.infolist())
            if size > min(MAX_BYTES, shutil.disk_usage(store.folder).free):
                raise WorkbenchError(f"{path} unpacks to {size / 1e9:.1f} GB: over 20 GB, or more than the disk holds.")
            if json.loads(archive.read(MARK))["format"] not in FORMATS:
                raise WorkbenchError(f"{path} was written by a newer release. Upgrade Transformer Workbench.")
            archive.extractall(folder, members)
            given = Store(Path(folder))
            runs = given.runs()
            if any(run.unreadable for run in runs):
                raise WorkbenchError(f"A run in {path} is damaged, or is from a newer release. Nothing was opened.")
            unpack_rows(store, given.folder)
            return [_add(store, unpack_model(store, run, given.folder), trust) for run in runs]
    except (FileNotFoundError, IsADirectoryError):
        raise WorkbenchError(f"There is no file {path}. Check the path.") from None
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError, EOFError):
        raise WorkbenchError(f"{path} is not a whole archive of results. Save or download it again.") from None


def _add(store: Store, run: Run, trust: bool) -> Run:
    """Store the run, unless the workspace has it already and would gain nothing by this copy."""
    held = store.get(run.id)
    if held:
        gains_trust = run.ok and trust and held.untrusted
        if _wholeness(run) < _wholeness(held) or (_wholeness(run) == _wholeness(held) and not gains_trust):
            return held
    files = [path for path in (*own_files(run), run.folder / MEASURED) if path.is_file() and path.name != "run.json"]
    return store.add(run.replace(untrusted=not trust), files)


def _wholeness(run: Run) -> tuple[bool, ...]:
    """Return what two copies of a run are ranked by, the most important first."""
    return not run.unreadable, run.ok, run.ok and not run.lacks_weights, not run.lacks_rows
