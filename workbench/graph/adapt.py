"""Fits the two ends of another tool's graph to a task: it takes what a tokenizer gives, and gives what is scored."""

import re
from pathlib import Path

import numpy as np
import onnx_ir as ir

from workbench.checkpoints import Config, saved_config
from workbench.checkpoints.config import encoder_step
from workbench.core import WorkbenchError
from workbench.graph import logits, pooling, subgraphs
from workbench.graph.edit import Builder, tidy
from workbench.inputs import MASK
from workbench.tasks import Task
from workbench.tasks.embeddings import EMBEDDING

ADAPTED = "workbench.adapted"
"""The metadata key for the sentences that tell the user how the graph's inputs and outputs were changed."""
HIDDEN_STATES = ("last_hidden_state", "token_embeddings")
CACHE = re.compile(r"past(_key_values|_key|_value)?[._]\d.*|use_cache_branch")


def adapt(model: ir.Model, folder: Path, task: Task) -> None:
    """Change the graph in place. `folder` holds its config."""
    notes = _derive_inputs(model.graph, folder, task) + _choose_output(model.graph, folder, task)
    if notes:
        model.metadata_props[ADAPTED] = " ".join(notes)
        tidy(model)


def _derive_inputs(graph: ir.Graph, folder: Path, task: Task) -> list[str]:
    """Compute an empty key-value cache and the tokens' positions inside the graph, so that it needs only the text."""
    inputs = {value.name: value for value in graph.inputs}
    if "input_ids" not in inputs:
        return []
    if "use_cache_branch" in inputs:  # a merged decoder, whose other branch is for a cache that is not empty
        for choice in [node for node in inputs["use_cache_branch"].consumers() if node.op_type == "If"]:
            subgraphs.take_branch(choice, "else_branch")
    add = Builder(graph[0])
    notes = []
    cache = [value for name, value in inputs.items() if CACHE.fullmatch(name) and value.shape is not None]
    derived = {value: _empty(add, value, inputs["input_ids"]) for value in cache}
    if cache:
        for value in [value for value in graph.outputs if value.name.startswith("present")]:
            graph.outputs.remove(value)
        notes.append(
            "The key-value cache is fixed as empty, so the file that is written suits scoring, not generation."
        )
    if "position_ids" in inputs and (cache or task.reader.reads_data):
        derived[inputs["position_ids"]] = _positions(add, inputs, saved_config(folder))
        notes.append("position_ids is counted inside the graph, and is no longer an input.")
    for value, computed in derived.items():
        value.replace_all_uses_with(computed)
        graph.inputs.remove(value)
    return notes


def _empty(add: Builder, cache: ir.Value, ids: ir.Value) -> ir.Value:
    """Return a cache that holds no tokens. Its first open axis is the batch, and any other has a length of zero."""
    batch_size = add("Gather", add("Shape", ids), [0])
    sizes = []
    has_batch_axis = False
    for size in cache.shape:
        if isinstance(size, int):
            sizes.append([size])
        elif has_batch_axis:
            sizes.append([0])
        else:
            sizes.append(batch_size)
            has_batch_axis = True
    zero = ir.tensor(np.zeros(1, cache.dtype.numpy()))
    return add("ConstantOfShape", add("Concat", *sizes, axis=0), value=zero)


def _positions(add: Builder, inputs: dict[str, ir.Value], config: Config) -> ir.Value:
    after_padding = re.search("roberta|camembert|mpnet|longformer", config.get("model_type", ""))
    first = config.get("pad_token_id", 1) + 1 if after_padding else 0
    if MASK in inputs:
        real = add("Cast", inputs[MASK], to=ir.DataType.INT64)
    else:
        real = add("Expand", [1], add("Shape", inputs["input_ids"]))
    count = add("CumSum", real, np.int64(1))  # (batch, tokens), 1 at the first real token
    positions = add("Add", count, np.int64(first - 1))
    zero_at_padding = add("Mul", positions, real)
    return add("Cast", zero_at_padding, to=inputs["position_ids"].dtype)


def _choose_output(graph: ir.Graph, folder: Path, task: Task) -> list[str]:
    """Put the task's output first, making it from what the graph gives if it has none of that name and meaning."""
    if not task.reader.reads_data:
        return []
    if task.head.output == logits.LOGITS:
        notes = logits.expose_logits(graph, saved_config(folder), task)
        if notes:
            return notes
    outputs = {value.name: value for value in graph.outputs}
    if task.head.output not in outputs:
        return _from_hidden_states(graph, folder, task)
    chosen = outputs[task.head.output]
    if task.head.output == EMBEDDING:
        _require_pooled_as_stated(chosen, saved_config(folder))
    if graph.outputs[0] is chosen:
        return []
    graph.outputs.remove(chosen)
    graph.outputs.insert(0, chosen)
    return [f"The first output is {task.head.output}."]


def _from_hidden_states(graph: ir.Graph, folder: Path, task: Task) -> list[str]:
    states = next((value for name in HIDDEN_STATES for value in graph.outputs if value.name == name), None)
    mask = next((value for value in graph.inputs if value.name == MASK), None)
    pools = task.head.output == EMBEDDING and mask is not None
    if states is None or not (pools or task.head.output in HIDDEN_STATES):
        return []
    made = ir.val(task.head.output, states.dtype, states.shape)
    last = ir.node("Identity", [states], outputs=[made])
    graph.append(last)
    if pools:
        last.replace_input_with(0, pooling.embedding(Builder(last), states, mask, folder))
        made.dtype = ir.DataType.FLOAT
        made.shape = ir.Shape(["batch", "width"])
        states.name = HIDDEN_STATES[0]  # which Optimum and sentence-transformers read
    graph.outputs.insert(0, made)
    return [f"The first output is {task.head.output}, made from the hidden states."]


def _require_pooled_as_stated(embedding: ir.Value, config: Config) -> None:
    """Refuse a graph that pools for itself, if the folder has a setting that exporters leave out of that pooling."""
    pooling.require_prompts_pooled(config)
    kept = encoder_step(config).get("truncate_dim")
    width = logits.width_of(embedding)
    if kept and width and width > kept:
        raise WorkbenchError(
            f"The folder cuts embeddings to {kept} numbers (truncate_dim), but its ONNX file gives {width}. "
            "Give the PyTorch model, or remove truncate_dim from config_sentence_transformers.json."
        )
