"""Turns a PyTorch model into a float ONNX graph."""

import io
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from onnxscript.optimizer import fold_constants

from workbench.graph import LAYER
from workbench.graph.clean import clean
from workbench.inputs import MASK, Axes, Batch
from workbench.models.families import FAMILIES
from workbench.models.loading import TaskModule, tensors
from workbench.targets.onnx.rewrites import OPSET, exportable


def to_graph(module: TaskModule, example: Batch, axes: Axes) -> ir.Model:
    """Return the module as an ONNX graph, with its weights attached afterwards as views, so they are never copied.

    The tracing exporter is several times quicker than the newer one, and names each node for its module.
    """
    module.names = list(example)
    shapes = {module.output: module.run(example).shape}
    shapes |= {name: array.shape for name, array in module.further_outputs(example).items()}
    axes = {name: _open_axes(module, name, axes[module.names[0]], len(shape)) for name, shape in shapes.items()} | axes
    outputs = list(shapes)
    names: dict[str, Any] = {"input_names": module.names, "output_names": outputs, "dynamic_axes": axes}
    graph_only: dict[str, Any] = {"export_params": False, "do_constant_folding": False}
    file = io.BytesIO()
    inputs = tuple(tensors(example).values())
    with (
        torch.no_grad(),
        _shorten_mask(module, example),
        exportable(module.model),
        _without_copying_weights(),
        _giving_all(module),
    ):
        weights = module.state_dict()  # a rewrite may name weights anew
        torch.onnx.export(module, inputs, file, opset_version=OPSET, dynamo=False, **names, **graph_only)  # type: ignore[arg-type]
    model = ir.from_proto(onnx.load_from_string(file.getvalue()))
    paths = {name for name, _ in module.model.named_modules()}
    for node in model.graph:
        node.metadata_props[LAYER] = _module_path(node.name or "", paths)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    fold_constants(model)

    for name in example.keys() - {value.name for value in model.graph.inputs}:  # unread, but a caller will pass it
        sizes = [axes[name].get(axis, size) for axis, size in enumerate(example[name].shape)]
        model.graph.inputs.append(ir.val(name, ir.DataType.from_numpy(example[name].dtype), sizes))
    for value in [value for value in model.graph.inputs if value.name not in example]:
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(weights[value.name].numpy())
        value.name = value.name.removeprefix("model.")
        model.graph.register_initializer(value)
    clean(model)
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None  # the runtime infers these itself; stored ones go stale in a rewrite
    for output, (name, shape) in zip(model.graph.outputs, shapes.items(), strict=True):
        output.shape = ir.Shape([axes[name].get(axis, size) for axis, size in enumerate(shape)])
    return model


def _open_axes(module: TaskModule, output: str, free: dict[int, str], rank: int) -> dict[int, str]:
    """Return the axes of an output that vary. Axes of one name are taken to be equal, so an unknown one has its own."""
    axes = module.task.head.output_axes(free, rank)
    return {axis: name if name in free.values() else f"{output}_{axis}" for axis, name in axes.items()}


@contextmanager
def _giving_all(module: TaskModule) -> Iterator[None]:
    """Make the module return the task's further outputs after its first."""
    further: list[torch.Tensor] = []

    def keep(_: Any, __: Any, result: Any) -> None:
        further[:] = module.task.head.further_outputs(result).values()

    with module.model.register_forward_hook(keep), module.register_forward_hook(lambda _, __, x: (x, *further)):
        yield


def _shorten_mask(module: TaskModule, example: Batch) -> AbstractContextManager[Any]:
    """Give an encoder a ready-made padding mask, if that is seen to give the same output. It needs five operators,
    where transformers builds one from some forty, which take a few percent of a pruned model's time."""
    if module.sparse or getattr(getattr(module.model, "config", None), "model_type", None) not in FAMILIES:
        return nullcontext()  # another family may add a window that a short example would not show

    def ready_mask(_: Any, args: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        padding = named[MASK][:, None, None] == 0
        return args, named | {MASK: padding.float() * torch.finfo(torch.float32).min}

    expected = module.run(example)
    hook = module.model.register_forward_pre_hook(ready_mask, with_kwargs=True)
    with suppress(Exception):
        if np.allclose(module.run(example), expected, atol=1e-5):
            return hook
    hook.remove()
    return nullcontext()


def _without_copying_weights() -> AbstractContextManager[Any]:
    """Keep the large weights from the exporter's shape inference, which copies them and needs only their shapes."""
    infer = torch._C._jit_pass_onnx_graph_shape_type_inference

    def with_small_weights(graph: Any, weights: dict[str, Any], opset: int) -> None:
        infer(graph, {name: x for name, x in weights.items() if not torch.is_tensor(x) or x.numel() < 10_000}, opset)

    return mock.patch.object(torch._C, infer.__name__, with_small_weights)


def _module_path(node_name: str, paths: set[str]) -> str:
    """Return a node's module: "/model/layer.0/query_3/MatMul" is in "layer.0.query", as "_3" counts repeated calls."""
    path = ""
    for scope in node_name.split("/")[2:-1]:
        options = (scope, re.sub(r"_\d+$", "", scope), scope.rpartition(".")[2])
        joined = (f"{path}.{option}".lstrip(".") for option in options)
        path = next((candidate for candidate in joined if candidate in paths), path)
    return path
