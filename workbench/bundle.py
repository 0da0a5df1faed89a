"""What leaves the workbench: a folder that runs without it, and the Python that makes a run again."""

import filecmp
import shutil
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.run import Rows, Run
from workbench.store import Store
from workbench.targets import TARGETS
from workbench.tasks.data import EXAMPLE, SAMPLE

SCRIPT = Path(__file__).with_name("samples") / "run_model.py"
RECIPE = "recipe.json"


def contents(run: Run) -> dict[str, Path | bytes]:
    run.require_ok("save")
    private = ("run.json", TARGETS[run.recipe.target].outline, TARGETS[run.recipe.target].listing)
    files: dict[str, Path | bytes] = {p.name: p for p in sorted(run.folder.glob("[!.]*")) if p.name not in private}
    return files | {SCRIPT.name: SCRIPT, RECIPE: run.recipe.to_json().encode()}


def save(run: Run, folder: Path) -> Path:
    """Replaces an earlier export, and never a file of the user's."""
    folder = folder.expanduser()
    return write(contents(run), folder, replace=(folder / RECIPE).exists() and (folder / SCRIPT.name).exists())


def write(files: dict[str, Path | bytes], folder: Path, replace: bool = False) -> Path:
    try:
        clashes = [name for name, new in files.items() if (folder / name).exists() and not _same(folder / name, new)]
        if clashes and not replace:
            raise WorkbenchError(f"{folder} already holds {', '.join(clashes)}. Choose another folder, or move them.")
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            if isinstance(content, Path):
                shutil.copyfile(content, folder / name)
            else:
                (folder / name).write_bytes(content)
    except OSError as error:
        raise WorkbenchError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    return folder


def _same(path: Path, content: Path | bytes) -> bool:
    return filecmp.cmp(path, content, shallow=False) if isinstance(content, Path) else path.read_bytes() == content


def reproduction(run: Run) -> str:
    job = run.job

    def file(rows: Rows) -> str | None:
        """Rows that a search split off are in no file of the user's, so the workspace's copy is named."""
        if rows.part:
            return str(Store(run.folder.parent.parent).path_of(rows))
        return None if rows.name in (SAMPLE, EXAMPLE) else rows.name

    options = {
        "task": job.task if job.model.kind == "checkpoint" and job.task != "text-classification" else None,
        "data": file(job.data),
        "calibration": file(job.calibration),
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
