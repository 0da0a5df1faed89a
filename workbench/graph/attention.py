"""Finds each softmax(Q K^T * scale + bias) V, and rewrites it without the arithmetic on shapes that tracing leaves.

A block first becomes one stand-in node, which other rewrites can reason about, and then standard operators again.
ONNX Runtime's own MultiHeadAttention is no faster, and its older releases get a padded batch wrong.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.graph import attention_forms
from workbench.graph.attention_forms import HEADS_FIRST, HEADS_FIRST_TRANSPOSED, Attention, Unfused
from workbench.graph.edit import Builder, replace

BLOCK = "AttentionBlock"
KEYS = 3
"""The last axis of the scores, which are batch by heads by queries by keys."""


def fuse_attention(graph: ir.Graph) -> tuple[int, list[str]]:
    """Fuse the attention blocks. Return how many were fused, and the reason for each that was not."""
    fused = 0
    reasons = []
    biases: dict[tuple[object, ...], ir.Value | None] = {}  # the layers share their mask
    for softmax in [node for node in graph.all_nodes() if node.op_type == "Softmax"]:
        value_product = attention_forms.value_product_of(softmax)
        if value_product is None:
            continue
        try:
            block = attention_forms.match(softmax, value_product)
        except Unfused as reason:
            reasons.append(str(reason))
            continue
        add = Builder(softmax)
        parts = (*block.addends, *block.masks)
        if parts not in biases:
            biases[parts] = _bias(add, block)
        options: dict[str, Any] = {
            "heads": block.heads,
            "scale": block.scale,
            "zeroes_blind_queries": int(block.zeroes_blind_queries),
        }
        replace(block.result, add(BLOCK, *block.projections, biases[parts], **options))
        fused += 1
    return fused, reasons


def _bias(add: Builder, block: Attention) -> ir.Value | None:
    """Return all that is added to the scores as one tensor of four axes, or None if nothing is, as for a picture."""
    addends = list(block.addends)
    for condition, if_true, if_false in block.masks:
        holds = add("Cast", condition, to=ir.DataType.BOOL)
        addends.append(add("Where", holds, np.float32(if_true), np.float32(if_false)))
    if not addends:
        return None
    total = addends[0]
    for addend in addends[1:]:
        total = add("Add", total, addend)
    return add("Expand", total, [1, 1, 1, 1])


def spell_out_attention(graph: ir.Graph) -> None:
    """Replace each stand-in by the few standard operators that it needs, with every shape a constant."""
    guarded: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}
    for node in [node for node in graph.all_nodes() if node.op_type == BLOCK]:
        add = Builder(node)
        split = add.constant([0, 0, node.attributes.get_int("heads"), -1])
        query, key, value = node.inputs[:3]  # each (batch, tokens, width)
        query = add("Transpose", add("Reshape", query, split), perm=list(HEADS_FIRST))  # (batch, heads, tokens, size)
        key = add("Transpose", add("Reshape", key, split), perm=list(HEADS_FIRST_TRANSPOSED))  # (..., size, tokens)
        value = add("Transpose", add("Reshape", value, split), perm=list(HEADS_FIRST))
        bias = node.inputs[3] if len(node.inputs) > 3 else None
        sees_a_key = None
        if bias is not None and node.attributes.get_int("zeroes_blind_queries"):
            if bias not in guarded:
                guarded[bias] = _guard(add, bias)
            bias, sees_a_key = guarded[bias]

        scores = add("Mul", add("MatMul", query, key), np.float32(node.attributes.get_float("scale")))
        if bias is not None:
            scores = add("Add", scores, bias)
        probabilities = add("Softmax", scores, axis=KEYS)
        mixed = add("MatMul", probabilities, value)  # (batch, heads, tokens, size)
        if sees_a_key is not None:
            mixed = add("Mul", mixed, sees_a_key)
        tokens_first = add("Transpose", mixed, perm=list(HEADS_FIRST))
        replace(node.outputs[0], add("Reshape", tokens_first, [0, 0, -1]))


def _guard(add: Builder, bias: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Return the bias without infinities, and for each query a 1 if it sees any key and else a 0.

    A softmax over nothing but minus infinity gives NaN. Exporters look for that in every layer's probabilities, but
    the mask alone tells where it will be.
    """
    finite = add("Max", bias, np.finfo(np.float32).min)
    sees_a_key = add("Greater", add.reduce("ReduceMax", bias, KEYS, keepdims=1), np.float32(-np.inf))
    return finite, add("Cast", sees_a_key, to=ir.DataType.FLOAT)
