"""A workspace's runs in one zip, to be opened in another."""

import json
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

from workbench.core import Finding, Listener, Repair, WorkbenchError
from workbench.core.run import LEFT_OUT
from workbench.workspace.run import Run
from workbench.workspace.saved_folder import own_files
from workbench.workspace.store import MEASURED, Store, record_of, write_atomically

MARK, FORMATS = "workbench.json", (1, 2)
"""Format 2 may hold models, and runs without their weights. An archive that has neither is written in format 1."""
MAX_BYTES, MAX_UPLOAD_BYTES = 20 * 10**9, 500 * 10**6
MODEL_FILE = r"\w[\w.-]*\.(json|txt|safetensors)"
MEMBER = re.compile(
    rf"runs/[0-9a-f]{{12}}/\.?\w[\w.-]*|examples/[0-9a-f]{{20}}\.examples\.json|models/[0-9a-f]+/{MODEL_FILE}"
)
WEIGHTS = re.compile(r"model\.(onnx|pt).*|weights\.npz")


def holds_model(store: Store, run: Run) -> bool:
    """Return whether the run's model lies in the workspace, in files that an archive can take along."""
    folder = run.job.model.folder
    inside = run.job.model.kind == "checkpoint" and folder.parent == store.folder / "uploads" and folder.is_dir()
    return inside and all(re.fullmatch(MODEL_FILE, path.name) for path in folder.iterdir())


def save(
    store: Store, path: Path, progress: Listener, weights: bool | None, can_rebuild: Callable[[Run], bool]
) -> list[Run]:
    """Write every run to a zip, and return those whose weights were left out. `weights` is as in `save_results`.

    Only an earlier archive is replaced, once the new one is whole.
    """
    if path.exists() and not (zipfile.is_zipfile(path) and zipfile.Path(path, MARK).exists()):
        raise WorkbenchError(f"{path} is there already, and is no archive of results. Choose another name.")
    files, stripped = _members(store, runs := store.runs()), list[Run]()
    for run in sorted(runs, key=lambda run: -(run.size_bytes or 0)):
        fits = sum(file.stat().st_size for file in files.values()) <= 0.9 * MAX_UPLOAD_BYTES
        if not (fits if weights is None else weights) and run.ok and not run.lacks_weights and can_rebuild(run):
            stripped.append(_without_weights(run))
            for name in ("run.json", *filter(WEIGHTS.fullmatch, run.files)):
                del files[f"runs/{run.id}/{name}"]
    is_plain = not any(x.lacks_weights for x in (*runs, *stripped)) and not any(holds_model(store, x) for x in runs)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        with zipfile.ZipFile(partial := Path(folder, path.name), "w", strict_timestamps=False) as archive:
            archive.writestr(MARK, json.dumps({"format": FORMATS[not is_plain]}))
            for run in stripped:
                archive.writestr(f"runs/{run.id}/run.json", record_of(run))
            for index, name in enumerate(sorted(files)):
                progress("Packing the results", index / len(files))
                archive.write(files[name], name)
        partial.replace(path)
    return stripped


def _members(store: Store, runs: list[Run]) -> dict[str, Path]:
    """Return the files that belong to these runs, by their names in an archive."""
    paths = [run.folder / name for run in runs for name in ("run.json", MEASURED, *run.files)]
    paths += [store.path_of(rows) for run in runs for rows in (run.job.data, run.job.calibration)]
    files = {path.relative_to(store.folder).as_posix(): path for path in paths}
    for model in (run.job.model for run in runs if holds_model(store, run)):
        files |= {f"models/{model.fingerprint}/{path.name}": path for path in model.folder.iterdir()}
    return {name: path for name, path in files.items() if MEMBER.fullmatch(name) and path.is_file()}


def _without_weights(run: Run) -> Run:
    message = "This run's model file was left out of its archive, to keep that small. Its figures are all here."
    rebuild = Repair(label="Make the model again", changes={})
    note = Finding.info(LEFT_OUT, message, "Run its recipe again to get the file.", repairs=(rebuild,))
    files = {name: size for name, size in run.files.items() if not WEIGHTS.fullmatch(name)}
    return run.replace(files=files).with_findings(note)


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
            if len(runs := given.runs()) < len(list(given.folder.glob("runs/*"))):
                raise WorkbenchError(f"A run in {path} is damaged, or is from a newer release. Nothing was opened.")
            for file in given.folder.glob("examples/*"):
                if not (copy := store.folder / "examples" / file.name).exists():
                    write_atomically(copy, file.read_bytes())
            return [_add(store, _with_model(store, run, given.folder / "models"), trust) for run in runs]
    except (FileNotFoundError, IsADirectoryError):
        raise WorkbenchError(f"There is no file {path}. Check the path.") from None
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError, EOFError):
        raise WorkbenchError(f"{path} is not a whole archive of results. Save or download it again.") from None


def _with_model(store: Store, run: Run, models: Path) -> Run:
    """Move the run's model into the workspace if the archive has it. Its fingerprint is checked when it is used."""
    model = run.job.model
    if model.kind != "checkpoint" or model.fingerprint not in (path.name for path in models.glob("*")):
        return run
    if not (folder := store.folder / "uploads" / f"model-{model.fingerprint}").exists():
        folder.parent.mkdir(exist_ok=True)
        (models / model.fingerprint).rename(folder)
        (models / model.fingerprint).mkdir()  # other runs may have the same model
    return run.replace(job=run.job.model_copy(update={"model": model.model_copy(update={"folder": folder})}))


def _add(store: Store, run: Run, trust: bool) -> Run:
    if held := store.get(run.id):
        ours, theirs = ((x.ok, x.ok and not x.lacks_weights) for x in (held, run))
        if theirs < ours or (theirs == ours and not (run.ok and trust and held.untrusted)):
            return held
    files = [path for path in (*own_files(run), run.folder / MEASURED) if path.is_file() and path.name != "run.json"]
    return store.add(run.replace(untrusted=not trust), files)
