"""A short-lived process that runs stages, so that a crash costs one run and memory comes back.

Calls and replies are pickles on the child's standard input and output. That gives three things that a
process pool does not: progress on the way, a log that keeps library noise out of the notebook, and a
child that ends with its parent on every platform, because its input closes.
"""

import contextlib
import ctypes
import gc
import os
import pickle
import pkgutil
import platform
import queue
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from typing import IO, Any

import cloudpickle
import psutil

from workbench import progress
from workbench.errors import Cancelled, WorkbenchError
from workbench.run import Fault, Finding

PROGRESS_SECONDS = 0.7
"""Each report makes the browser redraw, on the same cores that do the work."""


class Failed(Exception):
    """A call failed in the worker. `finding` is set where the cause is known."""

    def __init__(self, error: str, trace: str, finding: Finding | None = None) -> None:
        super().__init__(error)
        self.trace, self.finding = trace, finding


class Worker:
    """Starts on the first call, and again on the next one after `close`."""

    def __init__(self, threads: int, cancel: threading.Event | None = None) -> None:
        self._threads = threads
        self._cancel = cancel or threading.Event()
        self._process: subprocess.Popen[bytes] | None = None

    def preload(self, module: str) -> None:
        """Begin a slow import now, without waiting for it."""
        self._send((module, None))

    def call(self, function: str, *args: Any, on_progress: progress.Listener | None = None) -> Any:
        """Call "module:function" in the worker and wait for its result."""
        try:
            self._send((function, args))
            while True:
                if self._cancel.is_set():
                    raise Cancelled("Cancelled.")
                try:
                    kind, *body = self._replies.get(timeout=0.1)
                except queue.Empty:
                    continue
                if kind == "result":
                    return body[0]
                if kind != "progress":
                    raise self._death() if kind == "closed" else body[0](*body[1:])
                if on_progress:
                    on_progress(*body)
        except BaseException:
            self.close()
            raise

    @property
    def memory(self) -> int:
        with contextlib.suppress(psutil.Error):
            if self._process:  # in a Windows environment, python.exe only launches the real process
                root = psutil.Process(self._process.pid)
                return sum(process.memory_info().rss for process in [root, *root.children()])
        return 0

    def close(self) -> None:
        process, self._process = self._process, None
        if process and process.stdin:
            with contextlib.suppress(OSError):
                process.stdin.close()
            process.kill()
            process.wait()
            self._log.close()

    def _send(self, message: Any) -> None:
        self._process = self._process or self._start()
        assert self._process.stdin
        with contextlib.suppress(OSError):  # a dead worker is noticed, and explained, by the reading side
            self._process.stdin.write(cloudpickle.dumps(message))
            self._process.stdin.flush()

    def _start(self) -> "subprocess.Popen[bytes]":
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the process
        self._replies: queue.Queue[Any] = queue.Queue()
        settings = {
            "PYTHONPATH": os.pathsep.join(path or os.curdir for path in sys.path),
            "OMP_NUM_THREADS": str(self._threads),
            "TOKENIZERS_PARALLELISM": "false",
        }
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", "from workbench.worker import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | settings,
            # Jupyter interrupts a cell by signalling the kernel's whole group, and the panels' work must go on.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        replies = self._replies
        threading.Thread(
            target=_pump, args=(process.stdout, replies, lambda: replies.put(("closed",))), daemon=True
        ).start()
        return process

    def _death(self) -> Failed:
        assert self._process
        status = self._process.wait()
        self._log.seek(0)
        log = self._log.read()[-4000:].decode(errors="replace")
        finding = None
        if status == -9:
            finding = Finding(
                code="out-of-memory",
                severity="error",
                message="The worker process was killed, which is what the system does when memory runs out.",
                fix="Close other notebooks or choose a smaller model, and run again. Earlier runs are safe.",
            )
        return Failed(f"The worker process ended with status {status}.", log, finding)


def _pump(stream: IO[bytes], messages: "queue.Queue[Any]", on_close: Callable[[], Any]) -> None:
    try:
        with stream, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                messages.put(pickle.load(stream))
    finally:
        on_close()


def serve() -> None:
    """The child's side."""
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    pending: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_pump, args=(calls, pending, lambda: os._exit(1)), daemon=True).start()
    lock = threading.Lock()

    def reply(*message: Any) -> None:
        with lock:
            replies.write(pickle.dumps(message))
            replies.flush()

    last = -PROGRESS_SECONDS

    def tell(detail: str, fraction: float | None) -> None:
        nonlocal last
        if time.monotonic() - last > PROGRESS_SECONDS:
            last = time.monotonic()
            reply("progress", detail, fraction)

    progress.listeners.append(tell)
    while True:
        name, args = pending.get()
        if args is None:
            with contextlib.suppress(Exception):  # the call that needs the module will report it
                pkgutil.resolve_name(name)
            continue
        try:
            reply("result", pkgutil.resolve_name(name)(*args))
        except WorkbenchError as error:
            reply("error", WorkbenchError, str(error))
        except Exception as error:
            finding = error.finding if isinstance(error, Fault) else None
            reply("error", Failed, f"{type(error).__name__}: {error}", traceback.format_exc(), finding)
        gc.collect()
        if platform.libc_ver()[0] == "glibc":  # which keeps what was freed, while the other worker needs it
            ctypes.CDLL(None).malloc_trim(0)
