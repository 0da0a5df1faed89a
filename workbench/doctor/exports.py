"""Finds the cause of an export that failed, and the repair if there is one. Called in a worker."""

import re
from contextlib import nullcontext

from workbench.core import Finding, Recipe, Repair
from workbench.doctor import smallest_failure, tracing
from workbench.models.loading import load
from workbench.targets import TARGETS, ExportRequest, Target
from workbench.targets.onnx.rewrites import exportable


def add_repair(recipe: Recipe, name: str, label: str, automatic: bool = True, **more: object) -> Repair:
    return Repair(label=label, changes={"repairs": (*recipe.repairs, name), **more}, automatic=automatic)


def explain(target: Target, request: ExportRequest, recipe: Recipe, error: str) -> Finding | None:
    """Return the finding for an export that raised this error, or None if it exports when it is asked plainly."""
    blamed = target.blame_options(request, "unsupported-op", error.removeprefix("NotImplementedError: ")[:300])
    if blamed:
        return blamed
    model = request.weights
    task = request.task
    batch = request.inputs().example()
    calls_python = re.search("Python (function call|operator)|PythonOp", error)
    functions = tracing.custom_functions(load(model, task), batch) if calls_python else {}
    if functions:
        names = ", ".join(functions)
        where = next(iter(functions.values()))
        message = f"{names} is a custom autograd.Function, a call into Python that {target.title} cannot save."
        fix = "Inference needs only the body of its forward(), so that can be traced in its place."
        repair = add_repair(recipe, "inline-functions", "Inline its forward()")
        return Finding.error("python-op", message, fix, where, repairs=(repair,))
    refused = re.search(r"don't have an op for aten::(\w+).*Argument types: [^\n]*bool", error, re.DOTALL)
    fills = tracing.bool_fills(load(model, task), batch) if refused else {}
    if refused and fills:
        message = f"aten::{refused[1]} is given a bool to fill with, for which the tracer has no operator."
        where = fills.get(refused[1], next(iter(fills.values())))
        repair = add_repair(recipe, "cast-bools", "Pass the bool as a number")
        return Finding.error("unsupported-op", message, "Give it 0 or 1.", where, repairs=(repair,))

    if not target.attempt:
        return None
    module = load(model, task)
    rewritten = exportable(module.model) if target.name == "onnx" else nullcontext()
    with rewritten, module.repaired():  # or a fault that is already cured would be blamed
        found = smallest_failure.find(module, batch, target.attempt)
    if found is None:
        return None
    path, script, cause = found
    operator = re.search(r"\b(aten|prim|quantized)(::|\.)\w+", str(cause))
    others = " or ".join(other.name for other in TARGETS.values() if other.name != target.name)
    message = f"The smallest part that {target.title} fails on is a {type(module.model.get_submodule(path)).__name__}"
    message += f", at {operator[0]}" if operator else ""
    message += f". {type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:300]}"
    fix = f"Rewrite that part with plainer operators, or try {others}."
    script = smallest_failure.loading_code(model, task) + script
    return Finding.error("unsupported-op", message, fix, path or "the model's own forward()", script=script)
