"""The recipes of a sweep, which are alike but for one control."""

from collections.abc import Sequence
from typing import Any

from workbench.core import Recipe, WorkbenchError

VALUES: dict[str, tuple[Any, ...]] = {"sparsity": (0, 0.2, 0.4, 0.6, 0.8), "bits": (32, 16, 8, 4)}
"""The controls that can be swept, and the values that are tried unless others are given."""
QUANTIZE_BY_BITS = {32: "none", 16: "fp16", 8: "int8-dynamic", 4: "int4-weights"}
MAX_VALUES = 50


def recipes(base: Recipe, control: str, values: Sequence[Any] | None = None) -> list[Recipe]:
    """Return `base` at each value of the control. Of the usual values, those that cannot work with it are left out."""
    if control not in VALUES:
        raise WorkbenchError(f"{control!r} cannot be swept. Give {' or '.join(map(repr, VALUES))}.")
    if values is not None:
        if isinstance(values, str) or not isinstance(values, Sequence) or not 0 < len(values) <= MAX_VALUES:
            raise WorkbenchError(f"Give a list of up to {MAX_VALUES} values, such as {list(VALUES[control])}.")
        return [_at(base, control, value) for value in values]

    possible = []
    for value in VALUES[control]:
        try:
            possible.append(_at(base, control, value))
        except WorkbenchError as error:
            reason = error
    if len(possible) < 2:
        raise WorkbenchError(f"With this recipe, the {control} cannot be swept. {reason}")
    return possible


def _at(base: Recipe, control: str, value: Any) -> Recipe:
    if control == "sparsity":
        kind = "structured" if base.prune == "none" else base.prune
        return base.replace(prune=kind, sparsity=value) if value else base.replace(prune="none")
    if value not in QUANTIZE_BY_BITS:
        raise WorkbenchError(f"Weights cannot have {value!r} bits. Give 32, 16, 8 or 4.")
    is_static = value == 8 and base.quantize == "int8-static"
    return base if is_static else base.replace(quantize=QUANTIZE_BY_BITS[value])
