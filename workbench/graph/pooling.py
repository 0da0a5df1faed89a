"""Adds a sentence-transformers folder's pooling, dense and normalising steps to a graph that gives hidden states."""

from pathlib import Path
from typing import NoReturn

import numpy as np
import onnx_ir as ir
import safetensors.numpy

from workbench.checkpoints import Config, saved_config
from workbench.checkpoints.config import POOLING, encoder_step
from workbench.core import WorkbenchError
from workbench.graph.edit import Builder

FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""Newer configs list the modes, and older ones have a flag for each. Their results are joined in this order."""
VALUE_NAMES = ("module_input_name", "module_output_name")
SETTINGS = {
    "Pooling": {"pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension", *FLAGS},
    "Dense": {"in_features", "out_features", "bias", "activation_function", "use_residual", *VALUE_NAMES},
    "Normalize": set(VALUE_NAMES),
}
"""The steps that can be added, each with the settings that are understood."""
ACTIVATIONS = {"Identity": "Identity", "Tanh": "Tanh", "ReLU": "Relu", "Sigmoid": "Sigmoid"}
FLOAT = ir.DataType.FLOAT
TOKENS = 1
"""The token axis of hidden states, which are batch by tokens by width."""


def embedding(add: Builder, states: ir.Value, mask: ir.Value, folder: Path) -> ir.Value:
    """Return one vector for each text, by the steps that the folder lists, or else as the mean of its tokens."""
    config = saved_config(folder)
    steps = [step for step in config.get(POOLING, ()) if step["kind"] != "Transformer"] or [{"kind": "Pooling"}]
    for position, step in enumerate(steps):
        _require_understood(step, is_first=position == 0)
    require_prompts_pooled(config)

    states = add("Cast", states, to=FLOAT)
    is_real = add("Reshape", add("Cast", mask, to=FLOAT), [0, 0, 1])  # (batch, tokens, 1)
    pooled = [_pool(add, mode, states, is_real) for mode in _modes(steps[0])]  # each (batch, width)
    x = add("Concat", *pooled, axis=1)
    for step in steps[1:]:
        x = _dense(add, x, step, folder) if step["kind"] == "Dense" else add("LpNormalization", x, axis=1)
    width = encoder_step(config).get("truncate_dim")
    return add("Slice", x, [0], [width], [1]) if width else x


def require_prompts_pooled(config: Config) -> None:
    """Refuse a folder whose pooling skips the prompt's tokens. A graph is not told how many of them there are."""
    prompts = encoder_step(config).get("stated", {}).get("prompts") or {}
    if any(prompts.values()) and not all(step.get("include_prompt", True) for step in config.get(POOLING, ())):
        _refuse("The folder's pooling leaves out the prompt (include_prompt is false)")


def _refuse(cause: str) -> NoReturn:
    raise WorkbenchError(
        f"{cause}, which cannot be added to its ONNX file. "
        "Give the PyTorch model, or choose the task feature-extraction."
    )


def _require_understood(step: Config, is_first: bool) -> None:
    kind = step["kind"]
    if kind not in SETTINGS:
        _refuse(f"The folder has a {kind} step")
    if is_first != (kind == "Pooling"):
        _refuse(f"The folder has a {kind} step {'before any' if is_first else 'after the first'} pooling")
    for name, value in step.items():
        unknown = value and name not in ("kind", "type", "path", *SETTINGS[kind])
        on_another_tensor = name in VALUE_NAMES and value not in (None, "sentence_embedding")
        if unknown or on_another_tensor:
            _refuse(f"The folder's {kind} step has {name}={value!r}")


def _modes(step: Config) -> list[str]:
    listed = step.get("pooling_mode") or [mode for flag, mode in FLAGS.items() if step.get(flag)] or "mean"
    modes = [listed] if isinstance(listed, str) else listed
    for mode in modes:
        if mode not in FLAGS.values():
            _refuse(f"The folder's pooling has the mode {mode!r}")
    return modes


def _pool(add: Builder, mode: str, states: ir.Value, is_real: ir.Value) -> ir.Value:
    """Pool the real tokens. They are counted along the mask, so the padding may be on either side."""
    if mode == "max":
        penalty = add("Mul", add("Sub", is_real, np.float32(1)), np.float32(1e9))
        return add.reduce("ReduceMax", add("Add", states, penalty), TOKENS)
    weights = is_real
    position = add("CumSum", is_real, np.int64(TOKENS))  # 1 at the first real token
    if mode == "weightedmean":
        weights = add("Mul", is_real, position)
    elif mode in ("cls", "lasttoken"):
        wanted = np.float32(1) if mode == "cls" else add.reduce("ReduceSum", is_real, TOKENS, keepdims=1)
        weights = add("Where", add("Equal", position, wanted), is_real, np.float32(0))
    count = add("Max", add.reduce("ReduceSum", weights, TOKENS), np.float32(1e-9))
    total = add.reduce("ReduceSum", add("Mul", states, weights), TOKENS)
    return add("Div", total, add("Sqrt", count) if mode == "mean_sqrt_len_tokens" else count)


def _dense(add: Builder, x: ir.Value, step: Config, folder: Path) -> ir.Value:
    activation = (step.get("activation_function", "Tanh") or "Identity").rpartition(".")[2]
    if activation not in ACTIVATIONS:
        _refuse(f"The folder's Dense step has the activation {activation}")
    file = folder / step["path"] / "model.safetensors"
    if not file.exists():
        _refuse("The folder has a Dense step with no model.safetensors")
    tensors = {name: array.astype(np.float32) for name, array in safetensors.numpy.load_file(file).items()}

    def times(name: str) -> ir.Value:
        return add("MatMul", x, np.ascontiguousarray(tensors[name].T))

    y = times("linear.weight")
    if "linear.bias" in tensors:
        y = add("Add", y, tensors["linear.bias"])
    y = add(ACTIVATIONS[activation], y)
    if step.get("use_residual"):
        y = add("Add", y, times("residual.weight") if "residual.weight" in tensors else x)
    return y
