"""What leaves the workbench: a folder that runs without it, and the Python that makes a run again."""

import hashlib
import io
import json
import shutil
import tempfile
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.run import Rows, Run
from workbench.store import Store
from workbench.targets import TARGETS
from workbench.tasks.data import EXAMPLE, SAMPLE

SCRIPT = Path(__file__).with_name("samples") / "run_model.py"
RECIPE = "recipe.json"
MANIFEST = ".exported.json"


def contents(run: Run) -> dict[str, Path | bytes]:
    run.require_ok("save")
    private = ("run.json", TARGETS[run.recipe.target].outline, TARGETS[run.recipe.target].listing)
    files: dict[str, Path | bytes] = {p.name: p for p in sorted(run.folder.glob("[!.]*")) if p.name not in private}
    return files | {SCRIPT.name: SCRIPT, RECIPE: run.recipe.to_json().encode()}


def save(run: Run, folder: Path) -> Path:
    return write(contents(run), folder.expanduser())


def write(files: dict[str, Path | bytes], folder: Path) -> Path:
    """Replaces an earlier export once all is written, and never a file that the user made or edited."""
    try:
        hashes, earlier = {name: _hash(content) for name, content in files.items()}, _written(folder)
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


def _written(folder: Path) -> dict[str, str]:
    try:
        return {name: x for name, x in json.loads((folder / MANIFEST).read_bytes()).items() if Path(name).name == name}
    except (OSError, ValueError, AttributeError):
        return {}


def _hash(content: Path | bytes) -> str:
    with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def reproduction(run: Run) -> str:
    job = run.job

    def file(rows: Rows) -> str | None:
        """For rows that are in no file of the user's, the workspace's copy is named."""
        if rows.part:
            return str(Store(run.folder.parent.parent).path_of(rows))
        return None if rows.name in (SAMPLE, EXAMPLE) else rows.name

    options = {
        "task": job.task if job.model.kind == "checkpoint" and job.task != "text-classification" else None,
        "data": file(job.data),
        "calibration": file(job.calibration),
        "tokenizer": job.model.tokenizer and job.model.tokenizer.name,
        **job.data.options,
        "batch_size": job.batch_size if job.batch_size != 1 else None,
        "length": job.length,
        "threads": job.threads,
    }
    model = "model, example_inputs=example_inputs" if job.model.kind == "module" else repr(job.model.name)
    arguments = ", ".join([model, *(f"{name}={value!r}" for name, value in options.items() if value)])
    return (
        f"import workbench as wb\n\nbench = wb.Workbench({arguments})\n"
        f"run = bench.run(wb.{run.recipe!r})\nrun.save('out')\n"
    )
