"""Fits the two ends of another tool's graph to a task: it takes what a tokenizer gives, and gives what is scored."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import safetensors.numpy

from workbench.core import WorkbenchError
from workbench.graph.edit import Builder, tidy
from workbench.tasks import MASK, Task, saved_config
from workbench.tasks.config import POOLING, encoder_step

ADAPTED = "workbench.adapted"
"""The metadata key for the sentences that tell the user how the graph's inputs and outputs were changed."""
HIDDEN_STATES = ("last_hidden_state", "token_embeddings")
CACHE = re.compile(r"past(_key_values|_key|_value)?[._]\d.*|use_cache_branch")
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
ACTIVATIONS = {"Identity": "Identity", "Tanh": "Tanh", "ReLU": "Relu", "Sigmoid": "Sigmoid"}
FLOAT = ir.DataType.FLOAT


def adapt(model: ir.Model, folder: Path, task: Task) -> None:
    """Change the graph in place. `folder` holds its config."""
    notes = _derive_inputs(model.graph, folder, task) + _choose_output(model.graph, folder, task)
    if notes:
        model.metadata_props[ADAPTED] = " ".join(notes)
        tidy(model)


def _derive_inputs(graph: ir.Graph, folder: Path, task: Task) -> list[str]:
    """Compute an empty key-value cache and the tokens' positions inside the graph, so that it needs only the text."""
    inputs, notes = {value.name: value for value in graph.inputs}, []
    if (ids := inputs.get("input_ids")) is None:
        return []
    add, derived = Builder(graph[0]), {}
    for value in (value for name, value in inputs.items() if CACHE.fullmatch(name) and value.shape is not None):
        open_sizes = iter([add("Gather", add("Shape", ids), [0])])  # the batch size, and then a length of zero
        sizes = [[size] if isinstance(size, int) else next(open_sizes, [0]) for size in value.shape]
        zero = ir.tensor(np.zeros(1, value.dtype.numpy()))
        derived[value] = add("ConstantOfShape", add("Concat", *sizes, axis=0), value=zero)
    if derived:
        for value in [value for value in graph.outputs if value.name.startswith("present")]:
            graph.outputs.remove(value)
        notes.append(
            "The key-value cache is fixed as empty, so the file that is written suits scoring, not generation."
        )
    if (positions := inputs.get("position_ids")) is not None and (derived or task.reads_data):
        config = saved_config(folder)
        after_padding = re.search("roberta|camembert|mpnet|longformer", config.get("model_type", ""))
        first = config.get("pad_token_id", 1) + 1 if after_padding else 0
        real = (
            add("Cast", inputs[MASK], to=ir.DataType.INT64) if MASK in inputs else add("Expand", [1], add("Shape", ids))
        )
        counted = add("Mul", add("Add", add("CumSum", real, np.int64(1)), np.int64(first - 1)), real)
        derived[positions] = add("Cast", counted, to=positions.dtype)
        notes.append("position_ids is counted inside the graph, and is no longer an input.")
    for value, computed in derived.items():
        value.replace_all_uses_with(computed)
        graph.inputs.remove(value)
    return notes


def _choose_output(graph: ir.Graph, folder: Path, task: Task) -> list[str]:
    """Put the task's output first, making it from the hidden states if the graph stops at those."""
    outputs, inputs = {x.name: x for x in graph.outputs}, {x.name: x for x in graph.inputs}
    if not task.reads_data or graph.outputs[0].name == task.output:
        return []
    states = next((outputs[name] for name in HIDDEN_STATES if name in outputs), None)
    if (chosen := outputs.get(task.output)) is not None:
        graph.outputs.remove(chosen)
    elif states is not None and (task.output in HIDDEN_STATES or (task.name == "embeddings" and MASK in inputs)):
        graph.append(last := ir.node("Identity", [states], outputs=[chosen := ir.val(task.output, states.dtype)]))
        if task.name == "embeddings":
            last.replace_input_with(0, _embedding(Builder(last), states, inputs[MASK], folder))
            chosen.dtype, chosen.shape = FLOAT, ir.Shape(["batch", "width"])
            states.name = HIDDEN_STATES[0]  # which Optimum and sentence-transformers read
        else:
            chosen.shape = states.shape
    else:
        return []
    graph.outputs.insert(0, chosen)
    return [f"The first output is {task.output}{'' if task.output in outputs else ', made from the hidden states'}."]


def _embedding(add: Builder, states: ir.Value, mask: ir.Value, folder: Path) -> ir.Value:
    """Add the pooling, dense and normalising steps that the folder lists, or else the mean of the tokens."""
    x, weights = add("Cast", states, to=FLOAT), add("Reshape", add("Cast", mask, to=FLOAT), [0, 0, 1])
    for step in saved_config(folder).get(POOLING) or [{"kind": "Pooling", "pooling_mode": "mean"}]:
        flagged = [mode for mode in MODES for end in ("", "_token", "_tokens") if step.get(f"pooling_mode_{mode}{end}")]
        modes = [listed] if isinstance(listed := step.get("pooling_mode") or flagged, str) else listed
        activation = ACTIVATIONS.get(step.get("activation_function", "Tanh").rpartition(".")[2])
        file = folder / step.get("path", "") / "model.safetensors"
        if step["kind"] == "Pooling" and modes and set(modes) <= set(MODES):
            x = add("Concat", *(_pool(add, mode, x, weights) for mode in modes), axis=1)
        elif step["kind"] == "Dense" and activation and file.exists() and not step.get("use_residual"):
            dense = {name: array.astype(np.float32) for name, array in safetensors.numpy.load_file(file).items()}
            x = add("MatMul", x, np.ascontiguousarray(dense["linear.weight"].T))
            x = add(activation, add("Add", x, dense["linear.bias"]) if "linear.bias" in dense else x)
        elif step["kind"] == "Normalize":
            x = add("LpNormalization", x, axis=1)
        elif step["kind"] != "Transformer":
            message = f"The folder's {step['kind']} step cannot be added to its ONNX file. "
            raise WorkbenchError(message + "Give the PyTorch model, or choose the task feature-extraction.")
    width = encoder_step(saved_config(folder)).get("truncate_dim")
    return add("Slice", x, [0], [width], [1]) if width else x


def _pool(add: Builder, mode: str, states: ir.Value, weights: ir.Value) -> ir.Value:
    def over_tokens(op_type: str, x: ir.Value, keepdims: int = 0) -> Any:
        if add.graph.opset_imports[""] >= (13 if op_type == "ReduceSum" else 18):  # the axes became an input
            return add(op_type, x, [1], keepdims=keepdims)
        return add(op_type, x, axes=[1], keepdims=keepdims)

    if mode == "cls":
        return add("Gather", states, np.int64(0), axis=1)
    if mode == "max":
        return over_tokens(
            "ReduceMax", add("Add", states, add("Mul", add("Sub", weights, np.float32(1)), np.float32(1e9)))
        )
    if mode in ("weightedmean", "lasttoken"):
        place = add("CumSum", weights, np.int64(1))
        is_last = add("Cast", add("Equal", place, over_tokens("ReduceSum", weights, 1)), to=FLOAT)
        weights = add("Mul", weights, place if mode == "weightedmean" else is_last)
    count = add("Max", over_tokens("ReduceSum", weights), np.float32(1e-9))
    total = over_tokens("ReduceSum", add("Mul", states, weights))
    return add("Div", total, add("Sqrt", count) if mode == "mean_sqrt_len_tokens" else count)
