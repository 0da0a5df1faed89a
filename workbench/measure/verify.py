"""Holds an export against the model that it came from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from workbench.cache import Entry
from workbench.measure.cases import CASES, Case, load_cases
from workbench.run import Fault, Verification
from workbench.targets import TARGETS
from workbench.tasks.tokens import Batch, shape_of

Runner = Callable[[Batch], np.ndarray]
TOLERANCE = 1e-3


def place_of(batch: Batch) -> str:
    return "a batch of {} with length {}".format(*shape_of(batch))


def run_case(run: Runner, case: Case) -> np.ndarray:
    """The output, which must at least be finite and of the right shape."""
    batch, expected = case
    place = place_of(batch)
    frozen = "The model's code turns a size into a constant when traced. Use tensor operations there."
    try:
        output = run(batch)
    except Exception as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[-1][-300:]
        raise Fault("shape-frozen", f"The export fails on {place}: {reason.rstrip('.')}.", frozen) from error
    if output.shape != expected.shape:
        raise Fault("shape-frozen", f"On {place} the output has shape {output.shape}, not {expected.shape}.", frozen)
    if not np.isfinite(output).all():
        raise Fault("non-finite", f"The export gives NaN or infinity on {place}.", "Keep more of the model in fp32.")
    return output


def error_of(output: np.ndarray, case: Case) -> float:
    """The largest difference, relative to the largest expected value if that is above 1. Padding does not count."""
    batch, expected = case
    if expected.ndim >= 3 and "attention_mask" in batch and batch["attention_mask"].shape == expected.shape[:2]:
        real = batch["attention_mask"].astype(bool)
        output, expected = output[real], expected[real]
    difference = np.abs(np.subtract(output, expected, dtype=np.float32))
    return float(difference.max(initial=0) / np.abs(expected.astype(np.float32)).max(initial=1))


def check_case(run: Runner, case: Case) -> float:
    error = error_of(run_case(run, case), case)
    if not error <= TOLERANCE:
        raise Fault(
            "output-mismatch",
            f"On {place_of(case[0])} the export is {error:.2g} away from the original; {TOLERANCE:g} is rounding.",
            "Do not use this export.",
        )
    return error


def verify(run: Runner, cases: list[Case]) -> Verification:
    worst = max(check_case(run, case) for case in cases)
    return Verification(shapes=tuple(dict.fromkeys(shape_of(batch) for batch, _ in cases)), max_error=worst)


def check(out: Path, target: str, exported: Entry, probes: Entry, threads: int) -> dict[str, Any]:
    """The stage, for a target that runs its saved file as it is."""
    return {"verification": verify(TARGETS[target].load(exported.folder, threads), load_cases(probes.folder / CASES))}
