"""The two workers of this process, and how long they live."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

from workbench.core import Listener
from workbench.core.progress import PartialListener
from workbench.engine import memory, presence
from workbench.engine.worker import Worker, drop_models

T = TypeVar("T")
TORCH_IDLE_SECONDS = 120
LIGHT_IDLE_SECONDS = 900
MAX_WORKER_BYTES = 1000e6
"""An allocator keeps what a heavy stage used. Past these bytes, a fresh worker is worth its start-up time."""
MAX_TOGETHER_BYTES = 1200e6
"""Past this, the worker that is waiting is ended."""
MAX_BESIDE_LIGHT_BYTES = 700e6
"""On a small machine, the light worker is ended when the other passes this. It starts again in a second."""
MAX_WAITING_BYTES = 550e6
"""A worker that is larger than this drops its loaded models while the other one works."""


class Workers:
    """One worker that may import PyTorch, and a light one that never does. Both stay up between jobs."""

    def __init__(self) -> None:
        self.torch = Worker()
        self.light = Worker()
        self._lock = threading.RLock()
        self._idle_since = 0.0
        self._watcher: threading.Thread | None = None

    @contextmanager
    def held(self, threads: int, on_wait: Callable[[], None]) -> Iterator[None]:
        """Reserve the workers for one job."""
        while not self._lock.acquire(timeout=0.2):
            on_wait()
        try:
            self.torch.threads = self.light.threads = threads
            memory.claim()
            yield
        finally:
            self._idle_since = time.monotonic()
            if self._watcher is None:
                self._watcher = threading.Thread(target=self._end_idle_workers, daemon=True)
                self._watcher.start()
            self._lock.release()

    def call(
        self,
        work: Callable[[], T],
        torch: bool,
        timed: bool,
        cancel: threading.Event,
        listener: Listener,
        on_partial: PartialListener = id,
    ) -> T:
        """Return what `work` returns in one of the workers. Work that is `timed` waits until the other is at rest."""
        worker, other = (self.torch, self.light) if torch else (self.light, self.torch)
        other.make_room = lambda: None
        if other.bytes_used > MAX_WAITING_BYTES:
            other.call(drop_models, cancel)
        if timed:
            other.settle(cancel)
        elif torch and memory.limit() >= memory.SMALL_MACHINE:
            other.prepare()  # if it was ended to make room, its imports need not hold up the stage after this one

        def make_room() -> None:
            too_much = worker.bytes_used + other.bytes_used > MAX_TOGETHER_BYTES
            crowded = torch and memory.limit() < memory.SMALL_MACHINE and worker.bytes_used > MAX_BESIDE_LIGHT_BYTES
            if too_much or crowded or memory.headroom() < memory.ROOM_TO_WORK:
                other.close()

        worker.make_room = make_room
        try:
            with presence.announced() if timed else nullcontext():
                return worker.call(work, cancel, listener, on_partial)
        finally:
            worker.shrink(MAX_WORKER_BYTES, cancel)

    def _end_idle_workers(self) -> None:
        """End a worker that has been idle for long, and both if another notebook needs the memory."""
        while True:
            time.sleep(1)
            with self._lock:
                idle = time.monotonic() - self._idle_since
                needed = memory.claimed_elsewhere()
                for worker, limit in ((self.torch, TORCH_IDLE_SECONDS), (self.light, LIGHT_IDLE_SECONDS)):
                    if needed or idle > limit:
                        worker.close()
                if not (self.torch.running or self.light.running):
                    self._watcher = None
                    memory.give_back()
                    return


WORKERS = Workers()
