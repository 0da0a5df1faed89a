"""The one reader of ONNX files from other tools, for the pipeline and the doctor alike, and inputs to try on them."""

import ast
import os
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes import common

from workbench.core import Fault, Source
from workbench.graph import LAYER, SPAN_PARTS, SPANS, subgraphs
from workbench.graph.adapt import ADAPTED, adapt
from workbench.graph.edit import is_constant, layer_of
from workbench.graph.logits import LOGITS, RAW_LOGITS
from workbench.graph.runtime import open_session, runner
from workbench.inputs import Batch, Runner
from workbench.tasks import Task


def load(path: Path) -> ir.Model:
    model = ir.load(path, format="protobuf")
    model.ir_version = max(model.ir_version, 7)  # before 4, every weight had to be an input too
    common.RemoveInitializersFromInputsPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    subgraphs.link(model)
    for node in model.graph.all_nodes():
        node.metadata_props[LAYER] = layer_of(node) or _module_path(node)
    _find_weights(model, path)
    return model


def _stored_apart(model: ir.Model) -> list[ir.Value]:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return [value for value in values if isinstance(value.const_value, ir.ExternalTensor)]


def _find_weights(model: ir.Model, path: Path) -> None:
    """Point each weight at the real file behind any link, or raise a Fault if that file is absent or cut short.

    A link may lead only to where the graph really lies, or into the Hub's cache, so a model cannot read other files.
    """
    values = _stored_apart(model)
    if not values:
        return
    from huggingface_hub.constants import HF_HUB_CACHE

    allowed = (path.parent.resolve(), path.resolve().parent, Path(HF_HUB_CACHE).resolve())
    ends: dict[str, int] = {}
    for tensor in (value.const_value for value in values):
        ends[tensor.location] = max(ends.get(tensor.location, 0), (tensor.offset or 0) + tensor.nbytes)
    real = {name: (path.parent / name).resolve() for name in ends}
    for name, file in real.items():
        if not file.is_file():
            problem = f"which is not there; it should hold {ends[name]:,} bytes"
        elif ".." in Path(name).parts or not any(map(file.is_relative_to, allowed)) or file.stat().st_nlink > 1:
            problem = "which is a link to a file outside the model's folder"
        elif file.stat().st_size < ends[name]:
            problem = f"which has {file.stat().st_size:,} of its {ends[name]:,} bytes"
        else:
            continue
        fix = f"Put the whole of {name} itself beside {path.name}, under that very name."
        raise Fault("missing-external-data", f"The weights are in {name}, {problem}.", fix, str(path.parent / name))
    folder = os.path.commonpath([file.parent for file in real.values()])
    for value in values:
        old = value.const_value
        location = real[old.location].relative_to(folder).as_posix()
        value.const_value = ir.ExternalTensor(
            location, old.offset, old.length, old.dtype, shape=old.shape, name=old.name, base_dir=folder
        )


def _module_path(node: ir.Node) -> str:
    """Return a node's module path, from the newer exporter's scopes or an older name like "/encoder/query/MatMul"."""
    scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes")
    if scopes:
        return str(["", *ast.literal_eval(scopes)][-2])
    return ".".join((node.name or "").split("/")[:-1]).strip(".")


def inputs_of(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in graph.inputs if not is_constant(value)]


def signature(source: Source, task: Task) -> tuple[dict[str, tuple[str, bool]], str]:
    """Return each input's type and whether all its axes are open, and the name of the output that the task gets."""
    graph = read_model(source, task).graph
    fixed = {x for x in graph.inputs if any(isinstance(size, int) for size in x.shape or ())}
    inputs = {x.name: (x.dtype.numpy().name, x not in fixed) for x in inputs_of(graph)}
    first = graph.outputs[0].name
    return inputs, {SPAN_PARTS[0]: SPANS, RAW_LOGITS: LOGITS}.get(first, first)


def example(graph: ir.Graph, rows: int, length: int) -> Batch:
    """Return seeded random inputs, with these sizes wherever the graph leaves one open."""
    rng = np.random.default_rng(0)
    batch = {}
    for value in inputs_of(graph):
        sizes = value.shape if value.shape is not None else (None, None)
        shape = []
        for axis, size in enumerate(sizes):
            if isinstance(size, int) and size > 0:
                shape.append(size)
            else:
                shape.append(rows if axis == 0 else length)
        if "mask" in value.name:
            array: np.ndarray = np.ones(shape)
        elif value.dtype.is_floating_point():
            array = rng.normal(size=shape)
        else:
            array = rng.integers(table_rows(value) or 1, size=shape)
        batch[value.name] = np.asarray(array, value.dtype.numpy())
    return batch


def table_rows(ids: ir.Value) -> int:
    """Return the number of rows in the smallest table that these ids are looked up in, or 0."""
    sizes = []
    for node, slot in ids.uses():
        if node.op_type.startswith("Gather") and slot == 1 and is_constant(node.inputs[0]):
            sizes.append(node.inputs[0].const_value.shape[0])
        elif node.op_type in ("Cast", "Reshape", "Identity", "Flatten") and slot == 0:
            sizes.append(table_rows(node.outputs[0]))
        elif node.op_type == "EmbedLayerNormalization" and slot == 0 and is_constant(node.inputs[2]):
            sizes.append(node.inputs[2].const_value.shape[0])
    return min(filter(None, sizes), default=0)


def read_model(source: Source, task: Task) -> ir.Model:
    """Return a user's ONNX model in the form that the task runs it in."""
    model = load(source.folder / source.file)
    adapt(model, source.folder, task)
    return model


def open_model(source: Source, task: Task, threads: int) -> Runner:
    """Return a function that runs a user's ONNX model as the task does."""
    return runner(session_of(read_model(source, task), source.folder / source.file, threads))


def session_of(model: ir.Model, path: Path, threads: int) -> onnxruntime.InferenceSession:
    """Return a session for a model that was read from `path`. A file that needs no change is run as it is."""
    folder = _weights_folder(model)
    return open_session(model if folder or ADAPTED in model.metadata_props else path, threads, folder)


def _weights_folder(model: ir.Model) -> Path | None:
    return next((Path(value.const_value.base_dir) for value in _stored_apart(model)), None)


def intermediates(model: ir.Model, batch: Batch) -> list[tuple[ir.Node, np.ndarray]]:
    """Return each node with what it computes on this batch, in order."""
    copy = model.clone()
    values = [value for node in copy.graph for value in node.outputs if value.name]
    copy.graph.outputs.extend([value for value in values if not value.is_graph_output()])
    results = open_session(copy, 1, _weights_folder(model)).run([value.name for value in values], batch)
    return [(value.producer(), x) for value, x in zip(values, results, strict=True) if isinstance(x, np.ndarray)]
