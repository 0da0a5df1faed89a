"""Helpers for matching and editing ONNX nodes, which every rewrite uses."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from workbench.graph import LAYER, subgraphs

CONTRIB = "com.microsoft"


def layer_of(node: ir.Node) -> str:
    return node.metadata_props.get(LAYER, "")


def within(layer: str, paths: tuple[str, ...]) -> bool:
    return any(layer == path or layer.startswith(f"{path}.") for path in paths)


def source(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Return the node that produces a value, if it is of one of these types."""
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type in op_types else None


def sole_user(value: ir.Value, *op_types: str) -> ir.Node | None:
    """Return the only node that reads a value's contents, if it is of one of these types."""
    users = [node for node in value.consumers() if node.op_type != "Shape"]
    if len(users) != 1 or value.is_graph_output():
        return None
    return users[0] if users[0].op_type in op_types and users[0].graph is value.graph else None


def other_input(node: ir.Node, value: ir.Value) -> ir.Value:
    return node.inputs[1] if node.inputs[0] is value else node.inputs[0]


def is_constant(value: ir.Value | None, rank: int | None = None) -> bool:
    """Return whether a value is stored in the file, and has this many axes if `rank` is given."""
    if value is None or value.const_value is None:
        return False
    return rank is None or len(value.const_value.shape) == rank


def is_float_matrix(value: ir.Value) -> bool:
    return is_constant(value, 2) and value.const_value.dtype == ir.DataType.FLOAT


def read(value: ir.Value) -> np.ndarray:
    """Return a copy of a constant. Its file is unmapped again, so that memory holds one weight at a time."""
    tensor = value.const_value
    array = np.array(tensor.numpy())
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()
    return array


def weight_products(graph: ir.Graph) -> list[ir.Node]:
    """Return the linear layers: every MatMul of activations with a stored float matrix, in subgraphs too."""
    return [node for node in graph.all_nodes() if node.op_type == "MatMul" and is_float_matrix(node.inputs[1])]


def convolutions(graph: ir.Graph) -> list[ir.Node]:
    """Return every convolution whose weights and bias are stored as float32."""
    found = []
    for node in graph.all_nodes():
        if node.op_type != "Conv":
            continue
        is_stored = all(is_constant(value) for value in node.inputs[1:] if value is not None)
        if is_stored and node.inputs[1].const_value.dtype == ir.DataType.FLOAT:
            found.append(node)
    return found


def convolution_bias(conv: ir.Node) -> np.ndarray:
    """Return a convolution's bias, of shape (outputs,), or zeros if it has none."""
    if len(conv.inputs) > 2 and conv.inputs[2] is not None:
        return read(conv.inputs[2])
    return np.zeros(conv.inputs[1].const_value.shape[0], np.float32)


class Bias(NamedTuple):
    node: ir.Node  # the Add
    vector: ir.Value


def bias_of(product: ir.Node) -> Bias | None:
    """Return the Add that follows a product and the bias vector that it adds, or None."""
    add = sole_user(product.outputs[0], "Add")
    if add is None:
        return None
    vector = other_input(add, product.outputs[0])
    return Bias(add, vector) if is_constant(vector, 1) else None


def tidy(model: ir.Model) -> None:
    subgraphs.hoist_shared_nodes(model.graph)
    common.RemoveUnusedNodesPass()(model)
    common.TopologicalSortPass()(model)
    common.NameFixPass()(model)
    subgraphs.name_apart(model.graph)


class Builder:
    """Adds nodes ahead of an existing one, as part of its layer. Arrays among the inputs become constants.

    The constants go into the main graph, so that the nodes of any subgraph can read them.
    """

    def __init__(self, before: ir.Node) -> None:
        self.before = before
        self.graph = before.graph
        self.main_graph = subgraphs.main_graph(before.graph)

    def constant(self, array: Any, name: str = "") -> ir.Value:
        tensor = array if isinstance(array, ir.TensorProtocol) else ir.tensor(np.asarray(array))
        name = name or f"{layer_of(self.before)}.constant"
        taken = self.main_graph.initializers
        if name in taken:
            name = f"{name}_{len(taken)}"
        while name in taken:
            name += "_"
        value = ir.val(name, tensor.dtype, tensor.shape, const_value=tensor)
        self.main_graph.register_initializer(value)
        return value

    def many(self, op_type: str, inputs: Sequence[Any], outputs: int, domain: str = "", **attributes: Any) -> Any:
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        layer = layer_of(self.before)
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=outputs, name=f"{layer}/{op_type}")
        node.metadata_props[LAYER] = layer
        self.graph.insert_before(self.before, node)
        if domain:
            self.main_graph.opset_imports.setdefault(domain, 1)
        return node.outputs

    def __call__(self, op_type: str, *inputs: Any, domain: str = "", **attributes: Any) -> ir.Value:
        return self.many(op_type, inputs, 1, domain, **attributes)[0]

    def reduce(self, op_type: str, x: ir.Value, axis: int, keepdims: int = 0) -> ir.Value:
        """Add a reduction along one axis. The axis is an attribute in older opsets, and an input in newer ones."""
        input_since_opset = 13 if op_type == "ReduceSum" else 18
        if self.main_graph.opset_imports[""] >= input_since_opset:
            return self(op_type, x, [axis], keepdims=keepdims)
        return self(op_type, x, axes=[axis], keepdims=keepdims)


def replace(old: ir.Value, new: ir.Value) -> None:
    """Send `new` wherever `old` went. A graph output keeps its name and type."""
    if old.is_graph_output():
        name = old.name
        old.name = f"{old.name}_replaced"
        new.name = name
        new.type = old.type
        new.shape = old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
