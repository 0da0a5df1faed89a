"""The graph that TVM is handed, without its weights, in ONNX's container so that Netron can draw and cut it."""

from pathlib import Path

import onnx
import torch
from torch import fx

from workbench.graph import LAYER
from workbench.targets.tvm.program import Program, layer_of, operator


def write_outline(program: Program, layouts: dict[fx.Node, str], path: Path) -> None:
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
