"""Finds the logits in another tool's graph, which may give them under any name, or only as probabilities."""

import onnx_ir as ir

from workbench.checkpoints import Config
from workbench.checkpoints.config import label_names
from workbench.graph.edit import Builder, is_constant, source
from workbench.tasks import Task

LOGITS = "logits"
RAW_LOGITS = "raw_logits"
"""The second name is for a graph that already gives probabilities under the first."""
ACTIVATIONS = {"Softmax": "softmax", "QLinearSoftmax": "softmax", "LogSoftmax": "log-softmax", "Sigmoid": "sigmoid"}
CONVERSIONS = ("Identity", "Cast", "QuantizeLinear", "DequantizeLinear")


def expose_logits(graph: ir.Graph, config: Config, task: Task) -> list[str]:
    """Add the logits as the graph's first output, if it has them only in another form. Its own outputs all stay."""
    rank = 3 if task.head.per_token else 2
    named = [value for value in graph.outputs if value.name == LOGITS]
    for output in named or list(graph.outputs):
        if output.shape is not None and len(output.shape) != rank:
            continue
        activation = _last_activation(output, rank)
        width = width_of(activation.inputs[0] if activation else output) or width_of(output)
        expected = _expected_width(config, task)
        if activation and (width == expected or not (width and expected)):
            name = RAW_LOGITS if named else LOGITS
            _give_first(graph, name, _input_of(activation), output)
            kind = ACTIVATIONS[activation.op_type]
            return [f"{output.name} is the result of a {kind}, so what goes into that is added as the output {name}."]
        if not (activation or named) and width and width == expected and output.dtype.is_floating_point():
            _give_first(graph, LOGITS, output, output)
            return [f"{output.name} holds the logits, so it is also given as the output {LOGITS}."]
    return []


def _expected_width(config: Config, task: Task) -> int | None:
    if not config:
        return None
    return config.get("vocab_size") if task.head.predicts_tokens else len(label_names(config))


def _last_activation(output: ir.Value, rank: int) -> ir.Node | None:
    """Return the sigmoid, or the softmax over the last axis, from which an output comes."""
    node = output.producer()
    while node is not None and node.op_type in (*CONVERSIONS, "Log"):
        node = node.inputs[0].producer()
    if node is None or node.op_type not in ACTIVATIONS:
        return None
    return node if node.attributes.get_int("axis", -1) in (-1, rank - 1) else None


def _input_of(activation: ir.Node) -> ir.Value:
    if activation.op_type == "QLinearSoftmax":
        return Builder(activation)("DequantizeLinear", *activation.inputs[:3])
    return activation.inputs[0]


def width_of(value: ir.Value) -> int | None:
    """Return the size of a value's last axis, as it is declared or as the layer that gives it shows."""
    if value.shape is not None and len(value.shape) and isinstance(value.shape[-1], int):
        return value.shape[-1]
    node = source(value, "Add", "Gemm", "MatMul", *CONVERSIONS)
    if node is None:
        return None
    if node.op_type in CONVERSIONS:
        return width_of(node.inputs[0])
    biases = [x for x in node.inputs if is_constant(x, 1)]
    if biases:
        return biases[0].const_value.shape[0]
    if node.op_type != "Add" and is_constant(node.inputs[1], 2):
        return node.inputs[1].const_value.shape[0 if node.attributes.get_int("transB", 0) else 1]
    return None


def _give_first(graph: ir.Graph, name: str, value: ir.Value, shaped_like: ir.Value) -> None:
    output = ir.val(name, ir.DataType.FLOAT, shaped_like.shape)
    graph.append(ir.node("Cast", [value], {"to": ir.DataType.FLOAT}, outputs=[output]))
    graph.outputs.insert(0, output)
