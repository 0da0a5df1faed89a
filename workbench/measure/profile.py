"""The stage that asks a target's runtime where the time goes."""

from pathlib import Path
from typing import Any

from workbench.cache import Entry
from workbench.targets import TARGETS
from workbench.tasks.inputs import load_inputs


def profile(
    out: Path, target: str, built: Entry, example: Entry, batch_size: int, length: int, threads: int
) -> dict[str, Any]:
    batch = load_inputs(example.folder).shaped([length] * batch_size)
    return TARGETS[target].profile(built.folder, batch, threads, out)
