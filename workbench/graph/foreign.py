"""An ONNX file from another tool: its layers' names, and inputs that it should take."""

import ast
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from workbench.core import Source
from workbench.graph import LAYER, SPAN_PARTS, SPANS
from workbench.graph.edit import is_constant, layer_of
from workbench.graph.runtime import open_session, runner
from workbench.tasks import Batch, Runner, Task


def load(path: Path) -> ir.Model:
    model = ir.load(path, format="protobuf")
    model.ir_version = max(model.ir_version, 7)  # before 4, every weight had to be an input too
    common.RemoveInitializersFromInputsPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for node in model.graph:
        node.metadata_props[LAYER] = layer_of(node) or _module_path(node)
    return model


def _module_path(node: ir.Node) -> str:
    """Return a node's module path, from the newer exporter's scopes or an older name like "/encoder/query/MatMul"."""
    if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
        return str(["", *ast.literal_eval(scopes)][-2])
    return ".".join((node.name or "").split("/")[:-1]).strip(".")


def inputs_of(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in graph.inputs if not is_constant(value)]


def signature(path: Path) -> tuple[dict[str, tuple[str, bool]], str]:
    """Return each input's type and whether all its axes are open, and the name of the first output."""
    graph = ir.load(path, format="protobuf").graph
    fixed = {x for x in graph.inputs if any(isinstance(size, int) for size in x.shape or ())}
    inputs = {x.name: (x.dtype.numpy().name, x not in fixed) for x in inputs_of(graph)}
    return inputs, SPANS if graph.outputs[0].name == SPAN_PARTS[0] else graph.outputs[0].name


def example(graph: ir.Graph, rows: int, length: int) -> Batch:
    """Return seeded random inputs, with these sizes wherever the graph leaves one open."""
    rng, batch = np.random.default_rng(0), {}
    for value in inputs_of(graph):
        sizes = value.shape if value.shape is not None else (None, None)
        shape = [n if isinstance(n, int) and n > 0 else length if axis else rows for axis, n in enumerate(sizes)]
        if "mask" in value.name:
            array: np.ndarray = np.ones(shape)
        elif value.dtype.is_floating_point():
            array = rng.normal(size=shape)
        else:
            array = rng.integers(_table_rows(value) or 1, size=shape)
        batch[value.name] = np.asarray(array, value.dtype.numpy())
    return batch


def _table_rows(ids: ir.Value) -> int:
    """Return the number of rows in the smallest table that these ids are looked up in, or 0."""
    sizes = []
    for node, slot in ids.uses():
        if node.op_type.startswith("Gather") and slot == 1 and is_constant(node.inputs[0]):
            sizes.append(node.inputs[0].const_value.shape[0])
        elif node.op_type in ("Cast", "Reshape", "Identity", "Flatten") and slot == 0:
            sizes.append(_table_rows(node.outputs[0]))
    return min(filter(None, sizes), default=0)


def read_model(source: Source, task: Task) -> ir.Model:
    """Return a user's ONNX model in the form that the task runs it in."""
    return load(source.folder / source.file)


def open_model(source: Source, task: Task, threads: int) -> Runner:
    """Return a function that runs a user's ONNX model as the task does."""
    return runner(open_session(source.folder / source.file, threads))
