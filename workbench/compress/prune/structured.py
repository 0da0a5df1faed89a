"""The stage that makes the structurally pruned model."""

import tempfile
from pathlib import Path

from workbench.cache import Entry
from workbench.compress.prune.refit import cut_and_refit
from workbench.run import Source
from workbench.tasks.inputs import load_inputs
from workbench.tasks.model import load, save


def prune(
    out: Path, model: Source, task: str, calibration: Entry, budget: int, statistics: Entry, units: list[int]
) -> None:
    module, tokens = load(model, task), load_inputs(calibration.folder).head(budget).with_long_rows()
    sublayers = statistics.result["sublayers"]
    kept = {s["name"]: sorted(s["order"][:count]) for s, count in zip(sublayers, units, strict=True)}
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        shared = any(sublayer["calls"] > 1 for sublayer in sublayers)
        cut_and_refit(module, tokens, kept, statistics.folder, Path(scratch), shared)
    save(module, out, kept)
