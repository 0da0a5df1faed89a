"""Names the layers of a trace after the original's modules, or after what they do where it has none."""

import re
from collections import Counter
from typing import NamedTuple

import onnx_ir as ir

from workbench.debugger.effects import Layer
from workbench.debugger.flow import Flow
from workbench.debugger.products import is_product
from workbench.graph.edit import layer_of

LINEAR = "linear layer"
CONVOLUTION = "convolution"
EMBEDDINGS = "embeddings"
KINDS = {
    "attention": "Softmax|Attention",
    "normalization": "Normalization|ReduceL2|Sqrt",
    "activation function": "Gelu|Erf|Relu|Tanh|Sigmoid|Swish|Clip|Mish",
    "pooling": "Pool|Reduce|Gather|Slice",
    "sum": "Add|Sum",
}
"""A layer without weights is of the first kind whose operators it has."""
MADE_UP_NAME = r"(^|\.)product\d+$"


class Name(NamedTuple):
    name: str
    module: str | None
    kind: str


def name_layers(layers: list[Layer]) -> list[Name]:
    described = [_module_and_kind(layer.theirs.own_nodes(), layer.theirs.part.flow) for layer in layers]
    modules = Counter(module for module, _ in described)
    seen: Counter[str] = Counter()
    names = []
    for module, kind in described:
        name = module if module and modules[module] == 1 else f"{module} ({kind})" if module else kind
        seen[name] += 1
        is_repeated = described.count((module, kind)) > 1
        names.append(Name(f"{name} {seen[name]}" if is_repeated else name, module, kind))
    return names


def _module_and_kind(nodes: list[ir.Node], flow: Flow) -> tuple[str | None, str]:
    nodes = [node for node in nodes if node.outputs[0] in flow.varying] or nodes
    products = [node for node in nodes if is_product(node, flow)]
    tables = [node for node in nodes if node.op_type.startswith("Gather") and node.inputs[0] in flow.stored]
    op_types = " ".join(node.op_type for node in nodes)
    kind = next((kind for kind, pattern in KINDS.items() if re.search(pattern, op_types)), "reshaping")
    namesake = next((node for node in reversed(nodes) if re.search(KINDS.get(kind, ""), node.op_type)), nodes[-1])
    if tables and not products and kind != "attention":
        kind = EMBEDDINGS
    elif len(products) == 1 and kind != "attention":
        namesake = products[0]
        kind = CONVOLUTION if "Conv" in namesake.op_type else LINEAR
    elif products and kind != "attention":
        kind = f"{len(products)} layers together"
    path = _shared_path(products) if len(products) > 1 else layer_of(namesake)
    return re.sub(MADE_UP_NAME, "", path) or None, kind


def _shared_path(nodes: list[ir.Node]) -> str:
    shared = []
    for names in zip(*(layer_of(node).split(".") for node in nodes), strict=False):
        if len(set(names)) > 1:
            break
        shared.append(names[0])
    return ".".join(shared)
