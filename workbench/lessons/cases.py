"""Broken files for the export clinic. A student's name decides which faults they have, and where."""

import random
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from workbench.bench import Bench
from workbench.core.traces import Cause
from workbench.lessons.feedback import progress

CASES = 3


@dataclass(frozen=True)
class Case:
    """A broken file. What is wrong with it is for the checks, and is not shown."""

    file: Path
    node: str = field(repr=False)
    """The name of the output of the node at fault."""
    cause: Cause = field(repr=False)


def broken_files(bench: Bench, name: object, folder: str | Path = "clinic") -> list[Case]:
    """Export the model, and write copies of it that each have another fault. One name always gives the same."""
    healthy = bench.run(progress=progress)
    healthy.require_ok("copy")
    rng = random.Random(str(name).strip().casefold())
    Path(folder).mkdir(parents=True, exist_ok=True)
    cases = []
    with bench.working() as session:
        for number, fault in enumerate(rng.sample(list(FAULTS), CASES), 1):
            file = Path(folder, f"case-{number}.onnx")
            work = partial(plant, healthy.folder / "model.onnx", file.resolve(), fault, rng.random())
            cases.append(Case(file, session.call("Breaking a copy", work), FAULTS[fault]))
    return cases


def plant(healthy: Path, out: Path, fault: Any, seed: float) -> str:
    """Write a copy with one fault, and return the name of the faulty node's output. It is called in a worker."""
    import onnx_ir as ir

    model = ir.load(healthy)
    node = fault(model.graph, random.Random(seed))
    ir.save(model, out)
    return str(node.outputs[0].name)


def _products(graph: Any, square: bool) -> list[Any]:
    """Return attention's linear layers, whose weights are square, or else the feed-forward ones."""
    from workbench.quantize.recipes import candidates

    return [node for node in candidates(graph) if (len(set(node.inputs[1].const_value.shape)) == 1) == square]


def _change_weight(node: Any, change: Any) -> Any:
    import onnx_ir as ir

    weight = node.inputs[1]
    weight.const_value = ir.tensor(np.ascontiguousarray(change(weight.const_value.numpy())), name=weight.name)
    return node


def transposed_weight(graph: Any, rng: random.Random) -> Any:
    return _change_weight(rng.choice(_products(graph, square=True)), np.transpose)


def wrongly_scaled_weight(graph: Any, rng: random.Random) -> Any:
    return _change_weight(rng.choice(_products(graph, square=False)), lambda weight: 3 * weight)


def clipped_activations(graph: Any, rng: random.Random) -> Any:
    """Round a layer's input to a grid that is far too narrow, as calibration on the wrong data does."""
    from workbench.graph.edit import Builder

    node = rng.choice(_products(graph, square=False))
    add = Builder(node)
    grid = np.float32(0.001), np.uint8(128)
    integers = add("QuantizeLinear", node.inputs[0], *grid)
    node.replace_input_with(0, add("DequantizeLinear", integers, *grid))
    for value, name in ((integers, "integers"), (node.inputs[0], "rounded")):
        value.name = f"{node.outputs[0].name}.{name}"
    return node


def wrong_activation_function(graph: Any, rng: random.Random) -> Any:
    node = rng.choice([node for node in graph if node.op_type == "Gelu"])
    node.op_type = "Relu"
    node.attributes.clear()
    return node


def dropped_mask(graph: Any, rng: random.Random) -> Any:
    softmax = rng.choice([node for node in graph if node.op_type == "Softmax"])
    masking = softmax.inputs[0].producer()
    softmax.replace_input_with(0, masking.inputs[0])
    graph.remove(masking, safe=True)
    return softmax


FAULTS: dict[Any, Cause] = {
    transposed_weight: "weights",
    wrongly_scaled_weight: "weights",
    clipped_activations: "activations",
    wrong_activation_function: "export",
    dropped_mask: "export",
}
