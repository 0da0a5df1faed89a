"""Lets every workbench on a machine see when another is at work, so that background work can stand aside.

A job keeps an empty file in the system's temporary folder, which all users can list. Its name says whose job it is.
"""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

PREFIX = "transformer-workbench-job"


@contextmanager
def announced() -> Iterator[None]:
    """Show that this thread is at work."""
    with ExitStack() as files:
        with suppress(OSError):  # a job goes ahead even if it cannot be announced
            name = f"{PREFIX}.{os.getpid()}.{threading.get_ident()}."
            files.enter_context(tempfile.NamedTemporaryFile(prefix=name))
        yield


def others_at_work(own_thread: int | None) -> bool:
    """Return whether any thread on this machine, apart from this one of ours, has announced a job."""
    for file in Path(tempfile.gettempdir()).glob(f"{PREFIX}.*.*.*"):
        process, thread = file.name.split(".")[1:3]
        is_own = (process, thread) == (str(os.getpid()), str(own_thread))
        if not is_own and process.isdecimal() and psutil.pid_exists(int(process)):  # a killed job leaves its file
            return True
    return False
