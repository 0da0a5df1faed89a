"""Joins a decoder's first and later step into the one file that Optimum prefers. It holds no weights of its own.

Optimum opens each file with threads of its own, and idle ones spin. So it writes faster from one file than from two.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from workbench.generation.answering import FILES
from workbench.generation.loop import PAST

MERGED = "decoder_model_merged.onnx"
SWITCH = "use_cache_branch"


def write(folder: Path) -> str:
    """Write the file beside the two steps, and return its name."""
    first, later = (onnx.load(folder / name, load_external_data=False) for name in FILES[1:])
    inputs = {value.name: value for value in (*first.graph.input, *later.graph.input)}
    for name, value in inputs.items():
        if name.startswith(PAST):  # Optimum guesses the size of an empty cache's heads, and for Flan-T5 guesses wrong
            value.type.tensor_type.shape.dim[3].dim_param = "head_size"
    switch = helper.make_tensor_value_info(SWITCH, onnx.TensorProto.BOOL, [1])

    # Both branches must have the same outputs. Optimum keeps the encoder's keys and values from the first step.
    given = {value.name: value for value in later.graph.output}
    outputs = []
    for value in first.graph.output:
        if value.name not in given:
            shape = [size.dim_value for size in value.type.tensor_type.shape.dim]  # an open axis gives 0
            nothing = numpy_helper.from_array(np.zeros(shape, np.float32))
            later.graph.node.append(helper.make_node("Constant", [], [value.name], value=nothing))
        outputs.append(helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, None))

    def branch(graph: onnx.GraphProto) -> onnx.GraphProto:
        return helper.make_graph(graph.node, graph.name, [], outputs, graph.initializer)

    names = [value.name for value in outputs]
    choice = helper.make_node("If", [SWITCH], names, then_branch=branch(later.graph), else_branch=branch(first.graph))
    graph = helper.make_graph([choice], "decoder", [*inputs.values(), switch], first.graph.output)
    merged = helper.make_model(graph, ir_version=first.ir_version, opset_imports=first.opset_import)
    (folder / MERGED).write_bytes(merged.SerializeToString())
    return MERGED
