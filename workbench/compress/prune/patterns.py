"""The stage that records where each linear weight's zeros are."""

from pathlib import Path
from typing import Any

import numpy as np

from workbench.compress.prune.surgery import LINEAR, matrix
from workbench.run import Source
from workbench.tasks.model import load

FILE = "patterns.npz"


def record(out: Path, model: Source, task: str) -> dict[str, Any]:
    named = load(model, task).model.named_modules()
    weights = {name: matrix(layer).numpy() for name, layer in named if isinstance(layer, LINEAR)}
    bits: dict[str, Any] = {name: np.packbits(weight != 0, axis=1) for name, weight in weights.items()}
    np.savez(out / FILE, **bits)
    return {"widths": {name: weight.shape[1] for name, weight in weights.items()}}
