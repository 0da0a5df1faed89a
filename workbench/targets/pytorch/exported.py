"""Writes and reads torch.export programs. A program refuses any shape that it cannot take."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from workbench.inputs import Axes
from workbench.quantize.modules import Int8Linear
from workbench.targets.fx_graph import write_outline
from workbench.targets.pytorch.cleaning import clean_in_place

LINEAR = Int8Linear


def write(module: Any, example: dict[str, torch.Tensor], axes: Axes, path: Path, outline: Path) -> Counter[str]:
    """Write the program and return its operator counts. Inputs go by keyword, so their order cannot be mixed up."""
    free = {name: dict.fromkeys(axes[name], torch.export.Dim.AUTO) for name in example}
    program = torch.export.export(module, (), example, dynamic_shapes=free)
    with path.open("wb") as file:
        torch.export.save(program, file)
    clean_in_place(path)  # it has the example inputs, and a stack trace for each node
    nodes = {node.name: node for node in program.graph.nodes}
    signature = program.graph_signature
    steps = [node for node in nodes.values() if node.op == "call_function" and node.users]
    write_outline(steps, [nodes[x] for x in signature.user_inputs], nodes[signature.user_outputs[0]], {}, outline)
    return Counter(str(node.target) for node in program.graph.nodes if str(node.target).startswith("aten."))


def read(path: Path) -> tuple[Callable[..., Any], list[str]]:
    """Return a function of the inputs in order, and their names. Loading unpickles whatever the file holds."""
    with path.open("rb") as file:
        program = torch.export.load(file)
    module = program.module()
    spec = program.call_spec.in_spec
    names = [name for name in program.graph_signature.user_inputs if isinstance(name, str)]

    def call(*inputs: torch.Tensor) -> Any:
        given = iter(inputs)  # an input that was a plain value is a constant of the program, but must be passed
        values = [next(given) if name in names else name for name in program.graph_signature.user_inputs]
        args, named = spec.unflatten(values)
        return module(*args, **named)

    return call, names
