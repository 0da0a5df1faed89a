"""Finds the cause of an export that failed, and the repair if there is one. Called in a worker."""

import re

from workbench.cache import Entry
from workbench.doctor import narrow, tracing
from workbench.recipe import Recipe
from workbench.run import Finding, Repair, Source
from workbench.targets import TARGETS
from workbench.tasks.inputs import load_inputs
from workbench.tasks.model import load


def mend(recipe: Recipe, name: str, label: str, automatic: bool = True, **more: object) -> Repair:
    return Repair(label=label, changes={"repairs": (*recipe.repairs, name), **more}, automatic=automatic)


def explain(model: Source, task: str, example: Entry, recipe: Recipe, error: str) -> Finding | None:
    target, batch = TARGETS[recipe.target], load_inputs(example.folder).example()
    if re.search("Python (function call|operator)|PythonOp", error) and (
        functions := tracing.custom_functions(load(model, task), batch)
    ):
        return Finding(
            code="python-op",
            severity="error",
            message=f"{', '.join(functions)} is a custom autograd.Function, a call into Python that {target.title} "
            "cannot save.",
            fix="Inference needs only the body of its forward(), so that can be traced in its place.",
            where=next(iter(functions.values())),
            repairs=(mend(recipe, "inline-functions", "Inline its forward()"),),
        )
    refused = re.search(r"don't have an op for aten::(\w+).*Argument types: [^\n]*bool", error, re.DOTALL)
    if refused and (fills := tracing.bool_fills(load(model, task), batch)):
        return Finding(
            code="unsupported-op",
            severity="error",
            message=f"aten::{refused[1]} is given a bool to fill with, for which the tracer has no operator.",
            fix="Give it 0 or 1.",
            where=fills.get(refused[1], next(iter(fills.values()))),
            repairs=(mend(recipe, "cast-bools", "Pass the bool as a number"),),
        )

    found = narrow.narrow(module := load(model, task), batch, target.attempt)
    if found is None:
        return None
    path, script, cause = found
    operator = re.search(r"\b(aten|prim|quantized)(::|\.)\w+", str(cause))
    others = [other for other in TARGETS.values() if other is not target]
    return Finding(
        code="unsupported-op",
        severity="error",
        message=f"The smallest part that {target.title} fails on is a {type(module.model.get_submodule(path)).__name__}"
        + (f", at {operator[0]}" if operator else "")
        + f". {type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:300]}",
        fix=f"Rewrite that part with plainer operators, or try {' or '.join(other.name for other in others)}.",
        where=path or "the model's own forward()",
        script=narrow.loading(model, task) + script,
    )
