"""Brings a subject to the form that the debugger works on: its weights in a file, and the original's two ends."""

from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from workbench.cascade.graph import remove_student
from workbench.core import Fault
from workbench.graph import SPAN_PARTS, SPANS, files, foreign
from workbench.graph.adapt import ADAPTED, adapt
from workbench.graph.edit import Builder
from workbench.inputs import Axes, Batch, FixedShape
from workbench.tasks import Task

CASCADE_LEFT_OUT = (
    "The file is a cascade, whose small model has no layer in common with the original. Only its large model is "
    "traced, scored and mended here."
)


def unpack(path: Path, out: Path) -> tuple[ir.Model, list[str]]:
    """Write the file's graph for Netron, with its weights in a file beside it.

    Return the graph that reads them, and a note if part of the file was left out.
    """
    model = foreign.load(path)
    notes = [CASCADE_LEFT_OUT] if remove_student(model) else []
    common.TopologicalSortPass()(model)
    files.save_apart(model, out)
    del model  # it may hold all the weights
    (out / files.MODEL).replace(out / files.OUTLINE)
    return foreign.load(out / files.OUTLINE), notes


def fit_ends(model: ir.Model, folder: Path, task: Task, example: Batch) -> list[str]:
    """Make the graph take the original's inputs and give the task's output first. Return a note on each change.

    `folder` holds the original's config.
    """
    graph = model.graph
    by_name = all(value.name in example for value in graph.inputs)
    if not by_name and len(graph.inputs) == len(example) and example.keys().isdisjoint(x.name for x in graph.inputs):
        notes = [f"The inputs are renamed to {', '.join(example)}, by their order."]
        for value, name in zip(graph.inputs, example, strict=True):
            value.name = name
    else:
        notes = []
    adapt(model, folder, task)
    notes += filter(None, [model.metadata_props.pop(ADAPTED, "")])
    for value in list(graph.inputs):
        if value.name not in example:
            message = f"The file takes {value.name}, but the original is given only {', '.join(example)}."
            fix = "Give example_inputs under the file's names, or export again with the model's."
            raise Fault("input-mismatch", message, fix, value.name)
        wanted = ir.DataType.from_numpy(example[value.name].dtype)
        if value.dtype != wanted:
            notes.append(f"{value.name} is taken as {wanted.numpy().name}, and cast inside the graph.")
            _cast_inside(value, wanted)
    files.part_spans(graph)
    if task.head.output == SPANS and len(graph.outputs) > 1 and graph.outputs[0].name not in SPAN_PARTS:
        graph.outputs[0].name, graph.outputs[1].name = SPAN_PARTS
    return notes


def _cast_inside(value: ir.Value, dtype: ir.DataType) -> None:
    uses = list(value.uses())
    cast = Builder(value.graph[0])("Cast", value, to=value.dtype)
    cast.name = f"{value.name}.cast"
    value.dtype = dtype
    for node, slot in uses:
        node.replace_input_with(slot, cast)


def fixed_shape(graph: ir.Graph, axes: Axes) -> FixedShape:
    """Return the batch size and the length that the graph is fixed at, where the original's are free."""
    sizes = {}
    for value in graph.inputs:
        for axis, kind in axes[value.name].items():
            if value.shape is not None and axis < len(value.shape) and isinstance(value.shape[axis], int):
                sizes[kind] = value.shape[axis] if value.shape[axis] > 0 else None
    return FixedShape(sizes.get("batch"), sizes.get("length"))
