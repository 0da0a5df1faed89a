"""The saved folder: a model and a script that runs it without this package."""

import hashlib
import io
import json
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from workbench.core import RunRecord, Source, WorkbenchError

SCRIPT = Path(__file__).with_name("run_model.py")
RECIPE, ABOUT = "recipe.json", "export.json"
EXPORT, PRUNED = ".exported.json", ".pruned.json"
"""Each kind of save lists the files that it wrote, with their hashes, under a name of its own."""
DATA_FILE = re.compile(r"\w[\w.-]*\.(json|txt|model|codes|jinja|tiktoken|npz)|(model|graph)\.(?!py|so\b)[\w.]+")
TVM_CODE = ("model.so", "tvm_model.py")


def own_files(run: RunRecord) -> list[Path]:
    """Return the files that the run lists and that a run can have. Any other might be code that Python would import."""
    code = TVM_CODE if run.recipe.target == "tvm" else ()
    return [run.folder / name for name in sorted(run.files) if DATA_FILE.fullmatch(name) or name in code]


def contents(run: RunRecord) -> dict[str, Path | bytes]:
    """Return the saved folder's files by name. The run's graph for Netron stays in the workspace."""
    run.require_ok("save")
    shipped = [path for path in own_files(run) if path.stem != "graph" and path.name != "relax.txt"]
    about = {
        "format": 1,
        "oldest_onnxruntime": run.oldest_runtime,
        "checked_length": run.verification and run.verification.longest,
        "warnings": [
            f"{x.message} {x.fix}" for x in run.findings if x.severity == "warning" or x.code == "partly-checked"
        ],
    }
    written = {RECIPE: run.recipe.to_json().encode(), ABOUT: json.dumps(about, indent=2).encode()}
    return {**{path.name: path for path in (*shipped, SCRIPT)}, **written}


def write(files: dict[str, Path | bytes], folder: Path, source: Source, kind: str = EXPORT) -> Path:
    """Write the files and return the folder.

    Only files that an earlier save of this kind wrote are replaced or removed, and none that the source model needs.
    """
    try:
        hashes, earlier = {name: _hash(content) for name, content in files.items()}, _read_manifest(folder, kind)
        if is_source := folder.resolve() in (source.folder.resolve(), source.tokenizer_folder.resolve()):
            earlier = {} if not source.is_graph or source.file in earlier else earlier
        present = {name: _hash(folder / name) for name in {*hashes, *earlier} if (folder / name).exists()}
        if clashes := [x for x in hashes if x in present and present[x] not in (hashes[x], earlier.get(x))]:
            whose = ", of the model that this run was made from" * is_source
            raise WorkbenchError(f"{folder} already holds {', '.join(clashes)}{whose}. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as partial:
            for name, content in (files := files | {kind: json.dumps(hashes).encode()}).items():
                if isinstance(content, Path):
                    shutil.copyfile(content, Path(partial, name))
                else:
                    Path(partial, name).write_bytes(content)
            for name in files:
                Path(partial, name).replace(folder / name)
        for name in present.keys() - hashes.keys():
            if present[name] == earlier[name] and name not in _read_manifest(
                folder, PRUNED if kind == EXPORT else EXPORT
            ):
                (folder / name).unlink()
    except OSError as error:
        raise WorkbenchError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    return folder


def _read_manifest(folder: Path, kind: str) -> dict[str, str]:
    """Return the hashes of the files that the last save of this kind wrote."""
    for manifest in (kind, EXPORT):  # the first release listed both kinds under one name
        with suppress(OSError, ValueError, AttributeError):
            listed = {
                name: x for name, x in json.loads((folder / manifest).read_bytes()).items() if Path(name).name == name
            }
            if ("pruning.json" in listed) == (kind == PRUNED):
                return listed
    return {}


def _hash(content: Path | bytes) -> str:
    with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
