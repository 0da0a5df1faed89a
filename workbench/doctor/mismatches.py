"""Finds why an export that runs disagrees with its original. Called in a worker."""

from collections import defaultdict
from contextlib import ExitStack, suppress
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workbench.core import Fault, Finding, Recipe, Repair
from workbench.doctor import tracing
from workbench.doctor.exports import add_repair
from workbench.inputs import Batch, Runner, shape_of
from workbench.measure.verification import CASES, TOLERANCE, Case, check_case, error_of, load_cases
from workbench.models.loading import TaskModule, load
from workbench.targets import TARGETS, ExportRequest, Target

Problems = list[tuple[Case, Finding]]


def explain(
    target: Target, request: ExportRequest, exported: Path, probes: Path, recipe: Recipe, timed: tuple[int, int | None]
) -> Finding:
    """Return the finding for our own export, which failed verification. `timed` is the job's batch size and length."""
    model = request.weights
    task = request.task
    cases = load_cases(probes / CASES)
    fixed = request.inputs().fallback_shape(*timed)
    run = target.load(exported, 1)
    problems = problems_of(run, cases)
    blamed = problems and target.blame_options(request, "output-mismatch", problems[0][1].message)
    if blamed:
        return blamed
    if not problems:  # the stored graph is the one before tuning
        message = "The graph is right as it was exported, and wrong once it is fused."
        unfused = Repair(label="Leave it unfused", changes={"fuse": False}, automatic=True)
        return Finding.error("output-mismatch", message, repairs=(unfused,))
    if model.is_graph:
        return problems[0][1]
    module = load(model, task)
    if module.own_attention not in (None, "eager") and "own-attention" not in recipe.repairs:
        plain = [(batch, module.run(batch)) for (batch, _), _ in problems]
        if not problems_of(run, plain):
            message = f"The model answers differently with plain attention than with its own, {module.own_attention}."
            repair = add_repair(recipe, "own-attention", "Export the model's own attention")
            return Finding.error("output-mismatch", message, repairs=(repair,))
    first_case, first_problem = problems[0]
    if first_case is cases[0] and first_problem.code == "shape-frozen":
        return mistranslated(target, first_problem.message)
    finding = cause(module, run, cases, problems, target, exported / target.file)
    if finding.code != "shape-frozen" or task.head.has_parts:
        return finding

    length = shape_of(cases[0][0])[1]
    if any(shape_of(case[0])[1] == length for case, _ in problems):
        repairs = [Repair(label=f"Fix the batch size at {fixed[0]}", changes={"fixed_batch": fixed[0]}, automatic=True)]
    else:
        repairs = [Repair(label=f"Fix the length at {fixed[1]}", changes={"lengths": (fixed[1],)}, automatic=True)]
    if module.sparse:
        full = load(model.model_copy(update={"repairs": ("full-attention",)}), task)
        change = max(error_of(full.run(case[0]), case) for case in cases)
        label = f"Use full attention, at any length; outputs move by up to {change:.1%}"
        repairs.append(add_repair(recipe, "full-attention", label, automatic=False, lengths=(), fixed_batch=None))
    return finding.model_copy(update={"repairs": tuple(repairs)})


def mistranslated(target: Target, evidence: str) -> Finding:
    """Return the finding for an export that fails at the shape that it was made with, so that no fixed shape helps."""
    message = f"The exporter translated an operator wrongly, since even its own example does not run. {evidence}"
    others = " or ".join(name for name in TARGETS if name != target.name)
    return Finding.error("unsupported-op", message, f"Rewrite that part with plainer operators, or try {others}.")


def problems_of(run: Runner, cases: list[Case]) -> Problems:
    problems = []
    for case in cases:
        try:
            check_case(run, case)
        except Fault as fault:
            problems.append((case, fault.finding))
    return problems


def cause(
    module: TaskModule, run: Runner, cases: list[Case], problems: Problems, target: Target, path: Path, feed: Any = dict
) -> Finding:
    """Return the finding that best explains these problems. `feed` turns a batch into what the file takes."""
    mixup = _input_mixup(module, run, cases)
    if mixup:
        return mixup
    right = [batch for batch, _ in cases if all(batch is not case[0] for case, _ in problems)]
    same_shape = [pair for pair in problems if shape_of(pair[0][0]) in map(shape_of, right)]
    (batch, _), finding = (same_shape or problems)[0]
    line = tracing.frozen_line(module, right[0], batch) if right else None
    lengths = {shape_of(x)[1] for x in right}
    by_length = right and finding.code != "non-finite" and not any(shape_of(x[0])[1] in lengths for x, _ in problems)
    by_length = by_length and not _is_right_without_padding(module, run, batch)
    if not same_shape and (line or by_length or finding.code == "shape-frozen"):
        why = " This line gives a size to Python, so the trace kept it as a constant." if line else ""
        fix = "Use tensor operations there, or export for fixed shapes."
        return Finding.error("shape-frozen", finding.message + why, fix, line)
    layer = None
    with suppress(Exception):  # an export that does not run has no layers to look at
        layer = first_mismatched_layer(module, batch, target.intermediates(path, feed(batch)))
    message = finding.message + (f" The first layer that departs is {layer}." if layer else "")
    fix = "Export again from these very weights, in eval mode, and look at the code that leads to that layer."
    if line:
        message += f" At {line} a tensor's value goes to Python, so the trace kept the example's."
        fix = "Use torch.where or other tensor operations there."
    code = "non-finite" if finding.code == "non-finite" else "output-mismatch"
    return Finding.error(code, message, fix, layer or line)


def _is_right_without_padding(module: TaskModule, run: Runner, batch: Batch) -> bool:
    """Return whether the export is right at this shape for whole, single texts. The shape is then not to blame."""
    fills = {"attention_mask": 1, "token_type_ids": 0}
    plain = {name: np.full_like(x, fills[name]) if name in fills else x for name, x in batch.items()}
    return not problems_of(run, [(plain, module.run(plain))])


def _input_mixup(module: TaskModule, run: Runner, cases: list[Case]) -> Finding | None:
    """Return a finding if swapped or ignored inputs account for every output of the export."""
    names = list(cases[0][0])
    mistakes: dict[str, Any] = {}
    for a, b in combinations(names, 2):
        mistakes[f"takes {a} for {b}, and {b} for {a}"] = lambda x, a=a, b=b: x | {a: x[b], b: x[a]}
    for name in names[1:]:
        mistakes[f"ignores {name}"] = lambda x, name=name: x | {name: np.full_like(x[name], "mask" in name)}
    for what, mistake in mistakes.items():
        with suppress(Exception):
            if all(error_of(run(x), (mistake(x), module.run(mistake(x)))) <= TOLERANCE for x, _ in cases):
                message = f"The export {what}: given that mistake, the original gives the same outputs."
                fix = "Export again with inputs bound by name, and with padding in the example."
                return Finding.error("input-mismatch", message, fix)
    return None


def first_mismatched_layer(module: TaskModule, batch: Batch, computed: Any) -> str | None:
    """Return the first layer with weights whose output the export computes nowhere. It needs no names in the export."""
    by_size = defaultdict(list)
    for array in computed:
        by_size[array.size].append(array.ravel())
    departed: list[str] = []

    def look(name: str, output: Any) -> None:
        if isinstance(output, torch.Tensor):
            expected = output.numpy().ravel()
            close = (np.abs(x - expected).max() <= TOLERANCE * np.abs(expected).max() for x in by_size[expected.size])
            if not departed and not any(close):
                departed.append(name)

    with ExitStack() as hooks:
        for name, layer in module.model.named_modules():
            # A lookup of constant ids may have been folded away, or made for another batch size.
            if isinstance(getattr(layer, "weight", None), torch.Tensor) and not isinstance(layer, torch.nn.Embedding):
                hooks.enter_context(layer.register_forward_hook(lambda _, __, y, name=name: look(name, y)))
        module.run(batch)
    return next(iter(departed), None)
