"""What stands in the list for a run whose run.json cannot be read, so that it can be seen and deleted."""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from workbench.core import Finding, Job, Recipe, Rows, Source
from workbench.core.job import EXAMPLE
from workbench.workspace.run import Run

UNKNOWN = "an unknown model"


def damaged_run(folder: Path, error: Exception) -> Run:
    if isinstance(error, FileNotFoundError):
        cause = "its run.json is missing"
    elif isinstance(error, OSError):
        cause = f"its run.json cannot be opened ({error.strerror})"
    else:
        cause = "its run.json is damaged"
    return _stand_in(folder, cause, "Delete this run, and run its recipe again.")


def newer_run(folder: Path) -> Run:
    """Return a run that counts as untrusted, so that no run that is made here replaces it."""
    run = _stand_in(folder, "a newer release wrote it", "Upgrade Transformer Workbench to open it, or delete it.")
    return run.replace(untrusted=True)


def _stand_in(folder: Path, cause: str, fix: str) -> Run:
    changed = 0.0
    with suppress(OSError):  # another notebook may be deleting it
        changed = folder.stat().st_mtime
    model = Source(name=UNKNOWN, folder=Path(), fingerprint="", kind="module")
    rows = Rows(name=EXAMPLE, digest="", count=0, labelled=False)
    message = f"This run cannot be read, because {cause}."
    return Run(
        id=folder.name,
        created=datetime.fromtimestamp(changed, UTC),
        job=Job(model=model, task="module", data=rows, calibration=rows, batch_size=1, length=None, threads=1),
        recipe=Recipe(),
        findings=(Finding.error("unreadable-run", message, fix, str(folder / "run.json")),),
        stage="Opening the run",
        unreadable=cause,
        folder=folder,
    )
