"""The rows and the models that an archive takes along: how they are packed, and how they enter another workspace."""

import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from workbench.core import Examples, Rows, Source, WorkbenchError
from workbench.core.examples import SUFFIX
from workbench.workspace.run import Run
from workbench.workspace.shared_files import shared_file
from workbench.workspace.store import Store, write_atomically

MODEL_FILE = r"\w[\w.-]*\.(json|txt|safetensors)"
Members = dict[str, Path]
"""Files by their names in an archive."""


@dataclass(frozen=True)
class ModelFolders:
    """What an archive needs to know of a checkpoint's folder."""

    files: Callable[[Path], list[Path]]
    """It gives the files that belong to the model. Whatever lies beside them may be the user's data."""
    fingerprint: Callable[[Path], str]


def pack_rows(store: Store, rows: Rows, scratch: Path) -> Members:
    """Return the files that hold these rows, or none if the rows are no longer at hand.

    Pictures and tensors lie outside their examples, so they go into a zip that the examples name without a path.
    """
    path = store.path_of(rows)
    try:
        examples = Examples.load(path)
    except (OSError, ValueError):
        return {}
    if not examples.folder:
        return {f"examples/{path.name}": path}
    contents = scratch / f"{rows.digest}.zip"
    try:
        with zipfile.ZipFile(contents, "w") as archive:
            # With a file at the top, a reader keeps a folder that all the other names start with.
            archive.writestr("about these rows.txt", "Transformer Workbench scored or calibrated on these files.")
            for name, content in examples.files():
                archive.writestr(name, content)
    except WorkbenchError:  # the user has moved or changed them since
        return {}
    listing = scratch / path.name
    listing.write_bytes(examples.model_copy(update={"folder": Path(contents.name)}).model_dump_json().encode())
    return {f"examples/{file.name}": file for file in (listing, contents)}


def unpack_rows(store: Store, unpacked: Path) -> None:
    """Move the rows that the workspace lacks into it."""
    for file in unpacked.glob(f"examples/*{SUFFIX}"):
        kept = store.folder / "examples" / file.name
        if kept.exists():
            continue
        content = file.read_bytes()
        contents = file.with_name(file.name.replace(SUFFIX, ".zip"))
        if contents.exists():
            kept.parent.mkdir(exist_ok=True)
            folder = contents.replace(kept.with_name(contents.name))
            content = Examples.load(file).model_copy(update={"folder": folder}).model_dump_json().encode()
        write_atomically(kept, content)


def pack_model(store: Store, model: Source, folders: ModelFolders, scratch: Path) -> tuple[str, Members]:
    """Return the model's fingerprint in the archive and its files there. Only an unchanged upload is packed.

    Taking a path out of a config changes the fingerprint, though the model is the same.
    """
    folder = model.folder
    uploaded = model.kind == "checkpoint" and folder.parent == store.folder / "uploads" and folder.is_dir()
    if not uploaded or not all(re.fullmatch(MODEL_FILE, path.name) for path in folder.iterdir()):
        return model.fingerprint, {}
    fingerprint = folders.fingerprint(folder)
    if fingerprint != model.fingerprint:
        return model.fingerprint, {}
    files = [shared_file(path, scratch) for path in folders.files(folder)]
    if any(path.parent != folder for path in files):
        copy = Path(tempfile.mkdtemp(dir=scratch))
        files = [Path(shutil.copy(path, copy)) for path in files]
        fingerprint = folders.fingerprint(copy)
    return fingerprint, {f"models/{fingerprint}/{path.name}": path for path in files}


def unpack_model(store: Store, run: Run, unpacked: Path) -> Run:
    """Move the run's model into the workspace if the archive has it. Its fingerprint is checked when it is used."""
    model = run.job.model
    models = unpacked / "models"
    if model.kind != "checkpoint" or model.fingerprint not in (path.name for path in models.glob("*")):
        return run
    folder = store.folder / "uploads" / f"model-{model.fingerprint}"
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        (models / model.fingerprint).rename(folder)
        (models / model.fingerprint).mkdir()  # other runs may have the same model
    return with_model(run, folder=folder)


def with_model(run: Run, **changes: object) -> Run:
    """Return the run with these fields of its model's source changed."""
    return run.replace(job=run.job.model_copy(update={"model": run.job.model.model_copy(update=changes)}))
