"""Holds an export against the PyTorch model that it came from."""

from collections.abc import Callable

import numpy as np

from workbench.measure.cases import Case
from workbench.run import Fault, Verification
from workbench.tasks.tokens import Batch

Runner = Callable[[Batch], np.ndarray]
TOLERANCE = 1e-3


def shape_of(batch: Batch) -> tuple[int, int]:
    rows, length = batch["input_ids"].shape
    return rows, length


def run_case(run: Runner, case: Case) -> np.ndarray:
    """The output, which must at least be finite and of the right shape."""
    batch, expected = case
    place = "a batch of {} with {} tokens".format(*shape_of(batch))
    frozen = "The model's code turns a size into a constant when traced. Use tensor operations there."
    try:
        output = run(batch)
    except Exception as error:
        raise Fault("shape-frozen", f"The export fails on {place}: {error}", frozen) from error
    if output.shape != expected.shape:
        raise Fault("shape-frozen", f"On {place} the output has shape {output.shape}, not {expected.shape}.", frozen)
    if not np.isfinite(output).all():
        raise Fault("non-finite", f"The export gives NaN or infinity on {place}.", "Keep more of the model in fp32.")
    return output


def error_of(output: np.ndarray, case: Case) -> float:
    """The largest difference, relative to the largest expected value if that is above 1. Padding does not count."""
    batch, expected = case
    if expected.ndim == 3:
        real = batch["attention_mask"].astype(bool)
        output, expected = output[real], expected[real]
    return float(np.abs(output - expected).max() / max(1.0, np.abs(expected).max()))


def verify(run: Runner, cases: list[Case]) -> Verification:
    errors = {shape_of(case[0]): error_of(run_case(run, case), case) for case in cases}
    (rows, length), worst = max(errors.items(), key=lambda item: item[1])
    if not worst <= TOLERANCE:
        raise Fault(
            "output-mismatch",
            f"On a batch of {rows} with {length} tokens the float export is {worst:.2g} away from PyTorch; "
            f"at most {TOLERANCE:g} is rounding.",
            "Do not use this export. Try again with fuse=False, which leaves the graph as PyTorch wrote it.",
        )
    return Verification(shapes=tuple(errors), max_error=worst)
