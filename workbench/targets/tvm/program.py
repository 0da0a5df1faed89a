"""A module as torch.export sees it at one shape, with all that does not depend on the inputs worked out beforehand.

That is what finds the weights. Behind however many transposes, a weight is simply a value that is already known.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import fx

from workbench.graph import LAYER
from workbench.models.loading import TaskModule, tensors
from workbench.tasks import Batch

TRANSPOSES = ("t.default", "transpose.int", "permute.default", "numpy_T.default", "mT.default", "swapaxes.default")


def operator(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def layer_of(node: fx.Node) -> str:
    """Return the path of the module that the node is in."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1].partition("@")[0].partition(".")[2] if paths else ""


def _mutates(node: fx.Node) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))


class Program:
    def __init__(self, module: TaskModule, example: Batch, supported: Collection[str]) -> None:
        module.names = list(example)
        with torch.no_grad():
            exported = torch.export.export(module, tuple(tensors(example).values()))
            self._evaluate(exported)
            if any(_mutates(node) or operator(node) not in supported for node in self.steps):
                table = torch.export.default_decompositions().materialize()
                kept = {op: rule for op, rule in table.items() if str(op).partition(".")[2] not in supported}
                self._evaluate(exported.run_decompositions(kept))

    def _evaluate(self, exported: Any) -> None:
        stored, signature = exported.state_dict | exported.constants, exported.graph_signature
        targets = {spec.arg.name: spec.target for spec in signature.input_specs}
        self.inputs: list[fx.Node] = []
        self.known: dict[fx.Node, Any] = {}
        self.origins: dict[fx.Node, tuple[str, int]] = {}
        """For a known value, the parameter that it comes from and the transposes on the way."""
        self.steps: list[fx.Node] = []
        """What is left to compute at run time, in order."""
        for node in exported.graph.nodes:
            if node.name in signature.user_inputs:
                self.inputs.append(node)
            elif node.op == "placeholder":
                self.known[node] = stored[targets[node.name]].detach()
                self.origins[node] = targets[node.name].removeprefix("model."), 0
            elif node.op == "get_attr":
                self.known[node] = getattr(exported.graph_module, node.target)
            elif node.op == "output":
                self.output = next(x for x in node.args[0] if x.name in signature.user_outputs)
            elif _mutates(node):
                self.steps.append(node)
            elif not node.users:
                continue
            elif all(source in self.known for source in node.all_input_nodes):
                args, named = fx.node.map_arg((node.args, node.kwargs), self.known.__getitem__)
                self.known[node] = node.target(*args, **named)
                name, transposes = next((self.origins[x] for x in node.all_input_nodes if x in self.origins), ("", 0))
                self.origins[node] = name, transposes + (operator(node) in TRANSPOSES)
            else:
                self.steps.append(node)


def write_outline(program: Program, layouts: dict[fx.Node, str], path: Path) -> None:
    """Write the program without its weights, in ONNX's container, so that Netron can draw and cut it."""

    def described(node: fx.Node) -> onnx.ValueInfoProto:
        value = node.meta["val"]
        kind = onnx.helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=value.dtype).numpy().dtype)
        return onnx.helper.make_tensor_value_info(node.name, kind, list(value.shape))

    nodes, constants = [], {}
    for step in program.steps:
        sources = [source.name for source in step.all_input_nodes]
        nodes.append(onnx.helper.make_node(operator(step).partition(".")[0], sources, [step.name], step.name))
        nodes[-1].metadata_props.add(key=LAYER, value=layer_of(step))
        if step in layouts:
            nodes[-1].metadata_props.add(key="kernel", value=layouts[step])
        for source in step.all_input_nodes:
            if torch.is_tensor(known := program.known.get(source)):
                kind = described(source).type.tensor_type.elem_type
                constants[source] = onnx.TensorProto(name=source.name, dims=known.shape, data_type=kind)
    between = [described(step) for step in program.steps if torch.is_tensor(step.meta.get("val"))]
    ends = list(map(described, program.inputs)), [described(program.output)]
    graph = onnx.helper.make_graph(nodes, "torch.export", *ends, list(constants.values()), value_info=between)
    path.write_bytes(onnx.helper.make_model(graph).SerializeToString())
