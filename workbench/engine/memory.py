"""How much memory this user may have, and how much of it is left.

A container that passes its limit is killed whole, with every notebook in it. So the limit is watched from here.
"""

import ctypes
import gc
import math
import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
RESERVE = 120e6
"""Work is stopped this far below the limit, since it goes on growing until it is."""
FASTEST_GROWTH = 8e9
"""The most bytes that a worker fills in a second. It says how soon to look again."""
ROOM_TO_WORK = 250e6
"""With less than this left, an idle worker is ended to make room."""
WORTH_STOPPING = 300e6
"""A smaller worker is not what fills the memory, and is left to finish."""
SMALL_MACHINE = 4e9
"""Below this, only one notebook at a time keeps its workers."""


@cache
def _cgroup() -> tuple[float, Path]:
    """Return the lowest limit of this process's control groups, of version 1 or 2, and that group's folder."""
    found = [(math.inf, Path())]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        root, file = (CGROUPS / controllers, "memory.limit_in_bytes") if controllers else (CGROUPS, "memory.max")
        for group in (Path(name.lstrip("/")), *Path(name.lstrip("/")).parents):
            with suppress(OSError, ValueError):  # no such file, or the word "max"
                found.append((int((root / group / file).read_text()), root / group))
    return min(found)


def limit() -> int:
    """Return the usable bytes: the least of the machine's, a container's and what JupyterHub or Binder announces."""
    announced = os.environ.get("MEM_LIMIT", "")
    return int(min(psutil.virtual_memory().total, _cgroup()[0], (announced.isdigit() and int(announced)) or math.inf))


def headroom() -> float:
    """Return the bytes that may still be taken. Page cache does not count as used, since the system reclaims it."""
    most = limit()
    (enforced, group) = _cgroup()
    if most == psutil.virtual_memory().total:
        return math.inf  # without a limit the system swaps, or kills only the largest process
    if most == enforced:
        stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        usage, prefix = ("memory.current", "") if "anon" in stat else ("memory.usage_in_bytes", "total_")
        reclaimable = sum(int(stat.get(prefix + x, 0)) for x in ("active_file", "inactive_file", "slab_reclaimable"))
        return most - RESERVE - int((group / usage).read_text()) + reclaimable
    used = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            info = process.memory_info()
            used += info.rss - getattr(info, "shared", 0)
    return most - RESERVE - used


def give_back() -> None:
    """Return to the system what this process no longer uses, since another worker or notebook may need it."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # whose allocator keeps what was freed
        ctypes.CDLL(None).malloc_trim(0)


def _claim_file() -> Path:
    return Path.home() / ".cache" / "transformer-workbench" / "last-job"


def claim() -> None:
    """On a small machine, tell the user's other notebooks that this one is starting a job."""
    if limit() < SMALL_MACHINE:
        with suppress(OSError):
            _claim_file().parent.mkdir(parents=True, exist_ok=True)
            _claim_file().write_text(str(os.getpid()))


def claimed_elsewhere() -> bool:
    """Return whether another notebook has started a job on this small machine since this one did."""
    with suppress(OSError):
        return limit() < SMALL_MACHINE and _claim_file().read_text() != str(os.getpid())
    return False
