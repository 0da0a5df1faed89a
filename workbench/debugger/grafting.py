"""Puts layers of the original into the subject in place of its own, in float or quantized afresh."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnxscript import version_converter

from workbench.core import Fault, Recipe
from workbench.debugger.flow import Flow, operands
from workbench.debugger.links import Link
from workbench.graph.edit import Builder, convolutions, is_constant, read, replace, tidy
from workbench.quantize import embeddings, recipes, symmetric

AFRESH = Recipe(quantize="int8-dynamic", smooth=False).resolved()
"""A scale for each output channel and for each token needs no calibration, so no range can be wrong."""


def graft(
    model: ir.Model, original: Flow, links: Sequence[Link], in_float: Collection[int], afresh: Collection[int]
) -> None:
    """Replace the model's layers that end at the links with these indices."""
    chosen = sorted({*in_float, *afresh})
    their_ends = [original.named[link.theirs] for link in links]
    taken = {index: original.nodes_for([their_ends[index]], set(their_ends[:index])) for index in chosen}
    _raise_opset(model, original, [node for nodes in taken.values() for node in nodes])
    named = {value.name: value for node in model.graph for value in node.outputs}
    our_ends = [named[link.ours] for link in links]

    copier = _Copier(model.graph)
    to_round: list[ir.Node] = []
    for index, nodes in taken.items():
        add = Builder(our_ends[index].producer())
        read_values = {value for node in nodes for value in operands(node)}
        values = {}
        for link, ours, theirs in zip(links[:index], our_ends, their_ends, strict=False):
            if theirs in read_values:
                values[theirs] = _converted(add, ours, link.our_shape, link.their_shape, link.our_type, "float32")
        copies = copier.copy(nodes, values, add)
        link = links[index]
        result = _converted(add, values[their_ends[index]], link.their_shape, link.our_shape, "float32", link.our_type)
        result = add("Identity", result)  # it keeps the tensor's name, whatever quantizing does to the nodes ahead
        replace(our_ends[index], result)
        our_ends[index].name = f"{link.ours}_replaced"
        result.name = link.ours
        our_ends[index] = result
        if index not in in_float:
            to_round += copies
    tidy(model)
    _round_afresh(model.graph, set(to_round))
    tidy(model)


class _Copier:
    """Copies nodes of the original into a graph. Each weight is copied once, however many layers read it."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._weights: dict[ir.Value, ir.Value] = {}

    def copy(self, nodes: list[ir.Node], values: dict[ir.Value, ir.Value], add: Builder) -> list[ir.Node]:
        """Return the copies. `values` has the graph's stand-in for each value that they read, and gains their own."""
        copies = []
        for node in nodes:
            if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
                message = f"The layer to restore holds a {node.op_type} node, which cannot be copied between graphs."
                raise Fault("unsupported-op", message, "Run the original here, which exports it afresh.")
            inputs = [value and (values.get(value) or self._outer(value, add)) for value in node.inputs]
            outputs = add.many(node.op_type, inputs, len(node.outputs), node.domain, **node.attributes)
            values |= zip(node.outputs, outputs, strict=True)
            copies.append(outputs[0].producer())
            copies[-1].metadata_props.update(node.metadata_props)
        return copies

    def _outer(self, value: ir.Value, add: Builder) -> ir.Value:
        if is_constant(value):
            if value not in self._weights:
                self._weights[value] = add.constant(value.const_value, f"{value.name}.restored")
            return self._weights[value]
        given = next((each for each in self._graph.inputs if each.name == value.name), None)
        if given is None:  # the subject has dropped an input, such as the mask
            given = ir.val(value.name, value.dtype, value.shape)
            self._graph.inputs.append(given)
        return given


def _converted(
    add: Builder, value: ir.Value, shape: tuple[int, ...], new_shape: tuple[int, ...], dtype: str, new_dtype: str
) -> ir.Value:
    """Return the value in the other graph's type and layout. Only rows and tokens are ever joined into one axis."""
    if dtype != new_dtype:
        value = add("Cast", value, to=ir.DataType.from_numpy(np.dtype(new_dtype)))
    if len(new_shape) < len(shape):
        return add("Reshape", value, [-1, new_shape[-1]])
    if len(new_shape) > len(shape):
        rows = add("Gather", add("Shape", add.main_graph.inputs[0]), [0])
        return add("Reshape", value, add("Concat", rows, [-1, *new_shape[2:]], axis=0))
    return value


def _raise_opset(model: ir.Model, original: Flow, nodes: list[ir.Node]) -> None:
    """Bring the model up to the original's opset, if any of these nodes would mean something else in its own."""
    ours = model.opset_imports[""]
    theirs = original.graph.opset_imports[""]
    op_types = {node.op_type for node in nodes if not node.domain}
    if ours < theirs and any(onnx.defs.get_schema(op_type, theirs).since_version > ours for op_type in op_types):
        version_converter.convert_version(model, theirs, fallback=True)
        model.ir_version = max(model.ir_version, original.proto.ir_version)
        if model.opset_imports[""] != theirs:
            message = f"The layer to restore needs opset {theirs}, and the file cannot be converted from {ours}."
            raise Fault("version-unsupported", message, "Run the original here, which exports it afresh.")


def _round_afresh(graph: ir.Graph, nodes: set[ir.Node]) -> None:
    products = [node for node in recipes.candidates(graph) if node in nodes]
    tables = [node for node in embeddings.lookups(graph) if node in nodes]
    recipes.apply(products, tables, AFRESH, ranges={})
    for conv in [node for node in convolutions(graph) if node in nodes]:
        add = Builder(conv)
        weight = read(conv.inputs[1])
        integers, scales = symmetric(weight.reshape(len(weight), -1), 127, axis=1)
        floats = add("Cast", integers.reshape(weight.shape), to=ir.DataType.FLOAT)
        conv.replace_input_with(1, add("Mul", floats, scales.reshape(-1, *[1] * (weight.ndim - 1))))
