"""The saved folder: a model and a script that runs it without this package."""

import hashlib
import io
import json
import shutil
import tempfile
from pathlib import Path

from workbench.core import RunRecord, WorkbenchError

SCRIPT = Path(__file__).with_name("run_model.py")
RECIPE = "recipe.json"
WORKSPACE_ONLY = ("run.json", "relax.txt")
MANIFEST = ".exported.json"


def contents(run: RunRecord) -> dict[str, Path | bytes]:
    """Return the saved folder's files by name. The run's record and its graph for Netron stay in the workspace."""
    run.require_ok("save")
    shipped = [x for x in sorted(run.folder.glob("[!.]*")) if x.stem != "graph" and x.name not in WORKSPACE_ONLY]
    return {**{path.name: path for path in (*shipped, SCRIPT)}, RECIPE: run.recipe.to_json().encode()}


def write(files: dict[str, Path | bytes], folder: Path) -> Path:
    """Write the files and return the folder. An earlier export is replaced last, and a user's own edits never are."""
    try:
        hashes, earlier = {name: _hash(content) for name, content in files.items()}, _read_manifest(folder)
        present = {name: _hash(folder / name) for name in {*hashes, *earlier} if (folder / name).exists()}
        if clashes := [x for x in hashes if x in present and present[x] not in (hashes[x], earlier.get(x))]:
            raise WorkbenchError(f"{folder} already holds {', '.join(clashes)}. Choose another folder, or move them.")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as partial:
            for name, content in (files := files | {MANIFEST: json.dumps(hashes).encode()}).items():
                if isinstance(content, Path):
                    shutil.copyfile(content, Path(partial, name))
                else:
                    Path(partial, name).write_bytes(content)
            for name in files:
                Path(partial, name).replace(folder / name)
        for name in present.keys() - hashes.keys():
            if present[name] == earlier[name]:
                (folder / name).unlink()
    except OSError as error:
        raise WorkbenchError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    return folder


def _read_manifest(folder: Path) -> dict[str, str]:
    try:
        return {name: x for name, x in json.loads((folder / MANIFEST).read_bytes()).items() if Path(name).name == name}
    except (OSError, ValueError, AttributeError):
        return {}


def _hash(content: Path | bytes) -> str:
    with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
