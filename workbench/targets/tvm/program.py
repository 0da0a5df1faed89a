"""A module as torch.export sees it at one shape, with all that does not depend on the inputs worked out beforehand.

That is what finds the weights. Behind however many transposes, a weight is simply a value that is already known.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from workbench.inputs import Batch
from workbench.models.loading import TaskModule, tensors
from workbench.targets.fx_graph import operator

TRANSPOSES = ("t.default", "transpose.int", "permute.default", "numpy_T.default", "mT.default", "swapaxes.default")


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
        stored = exported.state_dict | exported.constants
        signature = exported.graph_signature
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
