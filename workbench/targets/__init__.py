"""The formats that a model can be exported to."""

from workbench.core import Recipe
from workbench.core.recipe import RULES
from workbench.targets.base import ExportRequest, Fitted, Profile, Target, Written
from workbench.targets.onnx import Onnx
from workbench.targets.pytorch import TorchExport, TorchScript
from workbench.targets.tvm import Tvm

TARGETS: dict[str, Target] = {target.name: target for target in (Onnx(), TorchScript(), TorchExport(), Tvm())}


def refusal(recipe: Recipe) -> str | None:
    """Return why the recipe's target cannot carry it out, or None."""
    target = TARGETS.get(recipe.target)
    if target is None:
        return f"target={recipe.target!r} cannot work. It should be {' or '.join(map(repr, TARGETS))}."
    for field, value in (("quantize", recipe.quantize), ("embeddings", recipe.embeddings)):
        if not target.takes(value):
            others = " and ".join(other.title for other in TARGETS.values() if other.takes(value))
            taken = ", ".join(target.accepts) or "float32 only"
            return f"Only {others} has kernels for {value} here; {target.name} takes {taken}. Change {field} or target."
    if len(recipe.lengths) > target.max_lengths > 1:
        return f"Each length is compiled apart. Give at most {target.max_lengths}."
    if len(recipe.lengths) > target.max_lengths:
        return f"A file for {target.name} holds one graph, so one length. Make a run for each."
    return None


RULES.append(refusal)
