"""A classifier reads only the first token, so its last layer need compute no other. This is exact."""

import onnx_ir as ir

from workbench.graph.attention import BLOCK
from workbench.graph.edit import Builder, is_constant, read, source

ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Pow", "Gelu", "Relu", "Tanh", "Erf", "Sigmoid"}
TOKENS = -2
"""The token axis of hidden states, and the query axis of an attention bias."""


def keep_first_token(graph: ir.Graph) -> int:
    """Slice the last layer down to the first token, and return the number of nodes that now work on one token."""
    # Walk backwards. A node needs only the first token if that is all that its readers want of it.
    wanted: set[tuple[ir.Node, int]] = set()
    narrowed: set[ir.Node] = set()
    for node in reversed(graph):
        if _reads_first_token(node):
            wanted.add((node, 0))
            continue
        slots = _tokenwise_inputs(node)
        uses = [tuple(use) for value in node.outputs for use in value.uses()]
        if slots and uses and wanted.issuperset(uses) and not any(value.is_graph_output() for value in node.outputs):
            narrowed.add(node)
            wanted.update((node, slot) for slot in slots)

    # Cut each value down where it enters those nodes.
    sliced: dict[ir.Value, ir.Value] = {}
    for node in [node for node in graph if node in narrowed]:
        node.outputs[0].shape = None
        for slot in _tokenwise_inputs(node):
            value = node.inputs[slot]
            if value.producer() not in narrowed:
                if value not in sliced:
                    sliced[value] = Builder(node)("Slice", value, [0], [1], [TOKENS])
                node.replace_input_with(slot, sliced[value])
    return len(narrowed)


def keeps_first_token(graph: ir.Graph) -> bool:
    """Return whether `keep_first_token` has been applied to the graph."""
    slices = (node for node in graph if node.op_type == "Slice" and all(map(is_constant, node.inputs[1:])))
    return any([read(value).tolist() for value in node.inputs[1:]] == [[0], [1], [TOKENS]] for node in slices)


def _reads_first_token(node: ir.Node) -> bool:
    """Return whether the node is hidden[:, 0] straight after a normalisation, which shows that axis 1 is tokens."""
    if node.op_type != "Gather" or node.attributes.get_int("axis", 0) != 1 or not is_constant(node.inputs[1], 0):
        return False
    states = node.inputs[0]
    add = source(states, "Add")
    if add:  # a narrowed model's normalisation is followed by a gain that is a matrix
        gain = source(add.inputs[0], "MatMul") or source(add.inputs[1], "MatMul")
        if gain and is_constant(gain.inputs[1], 2):
            states = gain.inputs[0]
    return read(node.inputs[1]) == 0 and source(states, "LayerNormalization") is not None


def _tokenwise_inputs(node: ir.Node) -> list[int]:
    """Return the input slots in which each token affects only its own output: none for a node that mixes tokens."""
    if node.op_type == BLOCK:
        return [slot for slot in (0, 3) if slot < len(node.inputs) and node.inputs[slot] is not None]
    if node.op_type == "LayerNormalization" and node.attributes.get_int("axis", -1) == -1:
        return [0]
    if node.op_type == "MatMul" and is_constant(node.inputs[1], 2):
        return [0]
    if node.op_type in ELEMENTWISE:
        return [slot for slot, value in enumerate(node.inputs) if not (is_constant(value, 0) or is_constant(value, 1))]
    return []
