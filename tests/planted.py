"""Plants one fault in an ONNX model. Each function changes it in place, and returns the outputs of the nodes at fault.

A function returns None if the model has no place for its fault. `rng` chooses among the places that it has.
"""

import numpy as np
from onnx import helper, numpy_helper

PRODUCTS = ("MatMul", "Gemm", "Conv", "MatMulInteger", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")


def anonymous(model):
    """Remove every name and note but those of the inputs and outputs."""
    graph = model.graph
    names = {"": ""} | {value.name: value.name for value in (*graph.input, *graph.output)}

    def renamed(name):
        return names.setdefault(name, f"t{len(names)}")

    for node in graph.node:
        node.input[:] = map(renamed, node.input)
        node.output[:] = map(renamed, node.output)
        for field in ("name", "doc_string", "metadata_props"):
            node.ClearField(field)
    for tensor in graph.initializer:
        tensor.name = renamed(tensor.name)
    graph.ClearField("value_info")
    return model


def _choose(rng, options):
    return options[rng.integers(len(options))] if options else None


def _constants(model):
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    return stored | {node.output[0]: node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"}


def _weights(model):
    """Return each product's node with its stored weights."""
    constants = _constants(model)
    behind = {x.output[0]: x.input[0] for x in model.graph.node if x.op_type in ("DequantizeLinear", "Transpose")}
    products = [node for node in model.graph.node if node.op_type in PRODUCTS]
    found = [(node, constants.get(behind.get(node.input[1], node.input[1]))) for node in products]
    return [(node, tensor) for node, tensor in found if tensor is not None and len(tensor.dims) > 1]


def _readers(model, tensor):
    return [node.output[0] for node, other in _weights(model) if other is tensor or other.name == tensor.name]


def _store(tensor, array):
    tensor.CopyFrom(numpy_helper.from_array(np.ascontiguousarray(array), tensor.name))


def changed_weight(model, rng):
    _, tensor = _choose(rng, _weights(model))
    weight = numpy_helper.to_array(tensor)
    noisy = weight + rng.normal(size=weight.shape) * weight.std() * (0.1 if weight.dtype.kind == "f" else 1)
    if weight.dtype.kind != "f":
        noisy = noisy.round().clip(np.iinfo(weight.dtype).min, np.iinfo(weight.dtype).max)
    _store(tensor, noisy.astype(weight.dtype))
    return _readers(model, tensor)


def transposed_weight(model, rng):
    square = [(node, tensor) for node, tensor in _weights(model) if tensor.dims[0] == tensor.dims[1]]
    if not square:
        return None
    _, tensor = _choose(rng, square)
    _store(tensor, numpy_helper.to_array(tensor).swapaxes(0, 1))
    return _readers(model, tensor)


def wrong_scale(model, rng):
    """Make a scale of weights or of activations eight times too large or too small, or else a float layer's factor."""
    constants = _constants(model)
    nodes = model.graph.node
    scales = {node.input[1] for node in nodes if node.op_type == "DequantizeLinear"}
    scales |= {node.input[2] for node in nodes if node.op_type == "DynamicQuantizeMatMul"}
    scales = scales or {x for node in nodes if node.op_type in ("Mul", "Div") for x in node.input}
    floats = [name for name in sorted(scales) if name in constants and constants[name].data_type == 1]
    name = _choose(rng, [name for name in floats if np.abs(numpy_helper.to_array(constants[name])).max() < 1e3])
    if name is None:
        return None
    array = numpy_helper.to_array(constants[name])
    constants[name].CopyFrom(numpy_helper.from_array(np.asarray(array * np.float32(rng.choice([8, 1 / 8]))), name))
    return [node.output[0] for node in nodes if name in node.input]


def wrong_activation(model, rng):
    others = {"Erf": "Tanh", "Gelu": "Relu", "Relu": "Softplus", "Tanh": "Softsign", "Sigmoid": "Tanh"}
    node = _choose(rng, [node for node in model.graph.node if node.op_type in others])
    if node is None:
        return None
    node.CopyFrom(helper.make_node(others[node.op_type], node.input, node.output))
    return [node.output[0]]


def dropped_mask(model, rng):
    """Leave the mask out of one attention block."""
    makers = {name: node for node in model.graph.node for name in node.output}
    places = [node for node in model.graph.node if node.op_type == "Attention" and len(node.input) > 3]
    for softmax in (node for node in model.graph.node if node.op_type == "Softmax"):
        node = makers[softmax.input[0]]
        while node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            node = makers[node.input[0]]
        if node.op_type == "Add":
            places.append(node)
    node = _choose(rng, places)
    if node is None:
        return None
    if node.op_type == "Attention":
        del node.input[3:]
    else:
        node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output))
    return [node.output[0]]


FAULTS = (changed_weight, transposed_weight, wrong_scale, wrong_activation, dropped_mask)
