"""Holds a file from another tool against its original. Called in a worker, and only on a file that is trusted."""

from pathlib import Path

import numpy as np

from workbench.cache import Entry
from workbench.doctor.compare import cause, problems_of
from workbench.measure.cases import CASES, load_cases
from workbench.measure.verify import error_of
from workbench.run import Finding, Source
from workbench.targets import TARGETS
from workbench.tasks.model import load
from workbench.tasks.tokens import Batch

ROUNDED = 0.25
"""How far quantization alone may move an output, as a share of the largest."""


def loads(path: Path, target: str) -> list[Finding]:
    try:
        TARGETS[target].open(path, 1)
    except Exception as error:
        message = f"PyTorch does not load it: {str(error).strip()[:400]}"
        fix = "Import any library that defines its operators, or export it again with this PyTorch."
        return [Finding(code="invalid-graph", severity="error", message=message, fix=fix, where=str(path))]
    return []


def compare(path: Path, target: str, quantized: bool, model: Source, task: str, probes: Entry) -> list[Finding]:
    cases, takes = load_cases(probes.folder / CASES), TARGETS[target].inputs(path)
    given = list(cases[0][0])
    unknown = [name for name in takes if name not in given]
    if unknown and len(takes) != len(given):
        message = f"The export takes {', '.join(takes)}, but the original is given {', '.join(given)}."
        fix = "Give example_inputs under the export's names, or export again with the model's."
        return [Finding(code="input-mismatch", severity="error", message=message, fix=fix, where=unknown[0])]
    sources = dict(zip(takes, given if unknown else takes, strict=True))
    opened = TARGETS[target].open(path, 1)

    def feed(batch: Batch) -> Batch:
        return {name: batch[sources[name]].astype(kind or batch[sources[name]].dtype) for name, kind in takes.items()}

    def run(batch: Batch) -> np.ndarray:
        return opened(feed(batch))

    problems = problems_of(run, cases)
    if quantized and problems and all(finding.code == "output-mismatch" for _, finding in problems):
        return [_rounding(max(error_of(run(case[0]), case) for case, _ in problems))]
    return [cause(load(model, task), run, cases, problems, target, path, feed)] if problems else []


def _rounding(error: float) -> Finding:
    message = f"The file is quantized, and up to {error:.1%} of the largest output away from the original."
    if error < ROUNDED:
        return Finding(code="quality-drop", severity="info", message=message, fix="Score it on your own data.")
    fix = (
        "Quantize with a reduced range, as the full one overflows on x86 without VNNI, and with per-channel scales. "
        "A run of the original here names the layers at fault. If it has none, the file is of other weights."
    )
    return Finding(code="quality-drop", severity="warning", message=message, fix=fix)
