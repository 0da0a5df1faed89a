"""Finds the cause of an export that failed, and the repair if there is one. Called in a worker."""

import re

from workbench.core import Finding, Recipe, Repair
from workbench.doctor import smallest_failure, tracing
from workbench.models.loading import load
from workbench.targets import TARGETS, ExportRequest, Target


def mend(recipe: Recipe, name: str, label: str, automatic: bool = True, **more: object) -> Repair:
    return Repair(label=label, changes={"repairs": (*recipe.repairs, name), **more}, automatic=automatic)


def explain(target: Target, request: ExportRequest, recipe: Recipe, error: str) -> Finding | None:
    """Return the finding for an export that raised this error, or None if it exports when it is asked plainly."""
    model, task, batch = request.weights, request.task, request.inputs().example()
    if re.search("Python (function call|operator)|PythonOp", error) and (
        functions := tracing.custom_functions(load(model, task), batch)
    ):
        return Finding.error(
            "python-op",
            f"{', '.join(functions)} is a custom autograd.Function, a call into Python that {target.title} "
            "cannot save.",
            "Inference needs only the body of its forward(), so that can be traced in its place.",
            next(iter(functions.values())),
            repairs=(mend(recipe, "inline-functions", "Inline its forward()"),),
        )
    refused = re.search(r"don't have an op for aten::(\w+).*Argument types: [^\n]*bool", error, re.DOTALL)
    if refused and (fills := tracing.bool_fills(load(model, task), batch)):
        return Finding.error(
            "unsupported-op",
            f"aten::{refused[1]} is given a bool to fill with, for which the tracer has no operator.",
            "Give it 0 or 1.",
            fills.get(refused[1], next(iter(fills.values()))),
            repairs=(mend(recipe, "cast-bools", "Pass the bool as a number"),),
        )

    found = smallest_failure.narrow(module := load(model, task), batch, target.attempt)
    if found is None:
        return None
    path, script, cause = found
    operator = re.search(r"\b(aten|prim|quantized)(::|\.)\w+", str(cause))
    others = [other for other in TARGETS.values() if other.name != target.name]
    return Finding.error(
        "unsupported-op",
        f"The smallest part that {target.title} fails on is a {type(module.model.get_submodule(path)).__name__}"
        + (f", at {operator[0]}" if operator else "")
        + f". {type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:300]}",
        f"Rewrite that part with plainer operators, or try {' or '.join(other.name for other in others)}.",
        path or "the model's own forward()",
        script=smallest_failure.loading(model, task) + script,
    )
