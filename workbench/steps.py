"""Runs one stage at a time: from the cache if it is there, or else in a worker."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filelock import Timeout

from workbench import machine
from workbench.cache import Entry, digest
from workbench.errors import Cancelled
from workbench.progress import Listener
from workbench.run import Finding, Rows
from workbench.store import Store
from workbench.worker import Worker

TORCH_STAGES = "workbench.measure.latency"
"""A module whose import brings in all that is slow to import."""
CROWDED = 900e6
"""An allocator keeps what a heavy stage used. Past these bytes, a fresh worker is worth its start-up time."""


class Steps:
    """Stages go by name, as "module:function", so that the calling process imports none of their libraries.

    A stage takes the folder to write to and then its inputs, and returns what fits in JSON. Its cache key is
    made from those same inputs, so it cannot depend on something that the key leaves out.
    """

    def __init__(self, store: Store, threads: int, cancel: threading.Event, listener: Listener) -> None:
        self.store, self.cancel, self.listener = store, cancel, listener
        self.torch, self.light = Worker(threads, cancel), Worker(threads, cancel)
        self.title = ""
        self.findings: list[Finding] = []

    @contextmanager
    def session(self) -> Iterator["Steps"]:
        """Hold the workspace, and leave no worker behind."""
        lock = self.store.lock()
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.2)
            except Timeout:
                self.listener("Waiting for another job in this workspace", None)
                if self.cancel.is_set():
                    raise Cancelled("Cancelled.") from None
        try:
            yield self
        finally:
            self.rest()
            try:
                self.store.cache.trim()
            finally:
                lock.release()

    def rest(self) -> None:
        """Give the workers' memory back."""
        self.torch.close()
        self.light.close()

    def call(self, title: str, function: str, *inputs: Any, torch: bool = False) -> Any:
        """Run a function in a worker, with no caching."""
        self.title = title
        self.listener(title, None)
        worker = self.torch if torch else self.light
        return worker.call(
            f"workbench.{function}",
            *(self.store.path_of(value) if isinstance(value, Rows) else value for value in inputs),
            on_progress=lambda detail, fraction: self.listener(f"{title}: {detail}" if detail else title, fraction),
        )

    def stage(self, title: str, function: str, *inputs: Any, torch: bool = False, per_cpu: bool = False) -> Entry:
        """`per_cpu` marks a result that another processor would not repeat."""
        key = digest(function, inputs, machine.software(), machine.hardware() if per_cpu else None)
        entry = self.store.cache.fetch(key, lambda out: self.call(title, function, out, *inputs, torch=torch))
        if self.torch.memory > CROWDED:
            self.torch.close()
            self.torch.preload(TORCH_STAGES)
        self.findings += [Finding(**finding) for finding in (entry.result or {}).get("findings", [])]
        return entry
