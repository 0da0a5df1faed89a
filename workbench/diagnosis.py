"""`wb.diagnose`: what is wrong with a file, a folder, or the model behind an error message."""

import os
import threading
from pathlib import Path

from workbench import doctor
from workbench.doctor.messages import recognise
from workbench.errors import WorkbenchError
from workbench.run import Finding
from workbench.worker import Failed, Worker

HEALTHY = "Nothing wrong was found."


def diagnose(subject: str | os.PathLike[str], *, cancel: threading.Event | None = None) -> list[Finding]:
    """Findings on a model file or folder, or the likely cause of pasted error text. No code in a file is run."""
    if not isinstance(subject, str | os.PathLike):
        raise WorkbenchError(f"diagnose() takes a path or the text of an error, not a {type(subject).__name__}.")
    text = os.fspath(subject).strip().strip('"')
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - pathlib raises on long or odd text
    if not text or not os.path.exists(path):  # noqa: PTH110
        if isinstance(subject, str) and " " in text and (finding := recognise(text)):
            return [finding]
        raise WorkbenchError(
            f"{text[:200]!r} is neither a file or folder, nor an error that the doctor knows. Check the path."
        )
    worker = Worker(threads=1, cancel=cancel)  # a damaged graph can crash the runtime that loads it
    try:
        return worker.call("workbench.doctor.files:examine", path)
    except Failed as failure:
        return [doctor.explain(failure, f"Reading {path}")]
    finally:
        worker.close()
