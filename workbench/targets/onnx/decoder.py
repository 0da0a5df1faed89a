"""Writes a language model as one graph that serves the prompt and each later token, with a key-value cache.

The graph is built from the weights, and not traced. A trace has three times the nodes, and with one token at a time
each node's overhead counts. The inputs and outputs have the names that Optimum gives them.
"""

from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.generation.loop import PAST, PRESENT
from workbench.graph import LAYER
from workbench.graph.clean import clean
from workbench.graph.edit import CONTRIB, Builder
from workbench.models.structure import Conv1D

FLOAT = ir.DataType.FLOAT
INT64 = ir.DataType.INT64
HEADS_FIRST = [0, 2, 1, 3]
GELU = {"gelu": "none", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}


class Decoder:
    def __init__(self, source: Any, fuse: bool) -> None:
        """With `fuse`, each attention is one node, which is faster, but needs opset 23 and so a recent runtime."""
        self.fuse = fuse
        self.config = source.config
        self.paths = {layer: path for path, layer in source.named_modules()}
        self.ids, self.positions = (ir.val(x, INT64, ["batch", "length"]) for x in ("input_ids", "position_ids"))
        self.mask = ir.val("attention_mask", INT64, ["batch", "total_length"])
        logits = ir.val("logits", FLOAT)
        self.end = ir.node("Identity", [self.ids], outputs=[logits])
        inputs = [self.ids, self.mask, self.positions]
        self.graph = ir.Graph(
            inputs, [logits], nodes=[self.end], opset_imports={"": 23 if fuse else 20}, name="decoder"
        )
        self.add = Builder(self.end)
        self.model = ir.Model(self.graph, ir_version=11 if fuse else 9)
        self.weight = cache(self._weight)
        self.bias = cache(self._bias)
        self.angles = cache(self._angles)
        x = self.gpt2(source.transformer) if self.config.model_type == "gpt2" else self.llama(source.model)
        x = self.linear(source.lm_head, x)
        cap = getattr(self.config, "final_logit_softcapping", None)
        if cap:
            x = self.add("Mul", self.add("Tanh", self.add("Div", x, np.float32(cap))), np.float32(cap))
        self.end.replace_input_with(0, x)
        logits.shape = ir.Shape(["batch", "length", len(source.lm_head.weight)])
        clean(self.model)

    def gpt2(self, stack: Any) -> ir.Value:
        add = self.add
        x = add("Add", self.look_up(stack.wte, self.ids), self.look_up(stack.wpe, self.positions))
        for index, block in enumerate(stack.h):
            attention = block.attn
            heads = block.attn.c_proj.nx // block.attn.head_dim
            parts = add.many(
                "Split", [self.linear(attention.c_attn, self.norm(block.ln_1, x))], 3, axis=2, num_outputs=3
            )
            x = add("Add", x, self.linear(attention.c_proj, self.attend(attention, index, parts, heads, heads, None)))
            hidden = self.activate(
                self.config.activation_function, self.linear(block.mlp.c_fc, self.norm(block.ln_2, x))
            )
            x = add("Add", x, self.linear(block.mlp.c_proj, hidden))
        return self.norm(stack.ln_f, x)

    def llama(self, stack: Any) -> ir.Value:
        """Llama's blocks. Qwen 3 and Gemma 3 also normalise queries and keys, and Gemma 3 what each sub-layer adds."""
        add = self.add
        x = self.look_up(stack.embed_tokens, self.ids)
        gemma = self.config.model_type == "gemma3_text"
        x = add("Mul", x, stack.embed_tokens.embed_scale.numpy()) if gemma else x
        for index, block in enumerate(stack.layers):
            attention = block.self_attn
            mlp = block.mlp
            normal = self.norm(block.input_layernorm, x)
            projections = attention.q_proj, attention.k_proj, attention.v_proj
            parts = [self.linear(p, normal) for p in projections]
            counts = [len(p.weight) // attention.head_dim for p in projections]
            for at, norm in enumerate(getattr(attention, name, None) for name in ("q_norm", "k_norm")):
                if norm:
                    by_head = self.norm(norm, add("Reshape", parts[at], [0, 0, counts[at], -1]))
                    parts[at] = add("Reshape", by_head, [0, 0, -1])
                angles = self.angles(stack.rotary_emb, f"{attention.layer_type}_" if gemma else "")
                parts[at] = add("RotaryEmbedding", parts[at], *angles, domain=CONTRIB)
            window = getattr(attention, "sliding_window", getattr(self.config, "sliding_window", None))
            window = None if self.config.model_type == "llama" else window
            mixed = self.linear(attention.o_proj, self.attend(attention, index, parts, counts[0], counts[1], window))
            x = add("Add", x, self.norm(block.post_attention_layernorm, mixed) if gemma else mixed)
            normal = self.norm(block.pre_feedforward_layernorm if gemma else block.post_attention_layernorm, x)
            activation = self.config.hidden_activation if gemma else self.config.hidden_act
            gated = add(
                "Mul", self.activate(activation, self.linear(mlp.gate_proj, normal)), self.linear(mlp.up_proj, normal)
            )
            mixed = self.linear(mlp.down_proj, gated)
            x = add("Add", x, self.norm(block.post_feedforward_layernorm, mixed) if gemma else mixed)
        return self.norm(stack.norm, x)

    def attend(self, attention: Any, index: int, parts: Any, heads: int, groups: int, window: int | None) -> ir.Value:
        """Add the new keys and values to the cached ones, and let each query read those that it may."""
        add = self.inside(attention)
        size = attention.head_dim
        scale = float(attention.scaling)
        past = [self.past(f"{index}.{kind}", groups, size) for kind in ("key", "value")]
        if self.fuse:
            sizes: dict[str, Any] = {"q_num_heads": heads, "kv_num_heads": groups}
            mixed, *present = add.many("Attention", [*parts, self.bias(window, 1), *past], 3, scale=scale, **sizes)
        else:  # heads that share a key are stacked as further rows of queries, so that no key is copied for them
            query, *new = (add("Transpose", add("Reshape", x, [0, 0, -1, size]), perm=HEADS_FIRST) for x in parts)
            present = [add("Concat", *pair, axis=2) for pair in zip(past, new, strict=True)]
            query = add("Reshape", query, [0, groups, -1, size])
            keys = add("Transpose", present[0], perm=[0, 1, 3, 2])
            scores = add(
                "Add", add("Mul", add("MatMul", query, keys), np.float32(scale)), self.bias(window, heads // groups)
            )
            mixed = add("Reshape", add("MatMul", add("Softmax", scores, axis=3), present[1]), [0, heads, -1, size])
            mixed = add("Reshape", add("Transpose", mixed, perm=HEADS_FIRST), [0, 0, -1])
        for kind, value in zip(("key", "value"), present, strict=True):
            value.name = f"{PRESENT}.{index}.{kind}"
            value.dtype = FLOAT
            value.shape = ir.Shape(["batch", groups, "total_length", size])
            self.graph.outputs.append(value)
        return mixed

    def past(self, name: str, groups: int, size: int) -> ir.Value:
        """Add an input for cached keys or values.

        Optimum makes its first, empty cache from the config's sizes. So where those are not the layer's, any is taken.
        """
        add = self.add
        heads = self.config.num_attention_heads
        usual = (groups, size) == (getattr(self.config, "num_key_value_heads", heads), self.config.hidden_size // heads)
        sizes = ["batch", groups if usual else f"heads_{name}", "past_length", size if usual else "head_size"]
        past = ir.val(f"{PAST}.{name}", FLOAT, sizes)
        self.graph.inputs.append(past)
        if usual:
            return past
        shape = add("Concat", add("Shape", past, end=1), [groups], add("Shape", past, start=2, end=3), [size], axis=0)
        return add("Reshape", past, shape, allowzero=1)

    def _bias(self, window: int | None, stacked: int) -> ir.Value:
        """Return what is added to the scores to hide padding, later tokens, and those that have left the window."""
        add = self.add
        one = np.int64(1)
        length, total = (add("Gather", add("Shape", x), one) for x in (self.ids, self.mask))
        queries = add("Unsqueeze", add("Tile", add("Range", add("Sub", total, length), total, one), [stacked]), [1])
        distance = add("Sub", queries, add("Range", np.int64(0), total, one))
        seen = add("GreaterOrEqual", distance, np.int64(0))
        seen = add("And", seen, add("Less", distance, np.int64(window))) if window else seen
        real = add("Unsqueeze", add("Cast", self.mask, to=ir.DataType.BOOL), [1, 2])
        return add("Where", add("And", seen, real), np.float32(0), np.float32(-1e30))

    def _angles(self, rotary: Any, kind: str) -> list[ir.Value]:
        """Return each token's row number, and tables of the cosines and sines for just these tokens' positions."""
        add = self.add
        gain = np.float32(getattr(rotary, f"{kind}attention_scaling"))
        positions = add("Reshape", add("Cast", self.positions, to=FLOAT), [-1, 1])
        angles = add("Mul", positions, getattr(rotary, f"{kind}inv_freq").numpy())
        rows = add("Reshape", add("Range", np.int64(0), add("Size", self.ids), np.int64(1)), add("Shape", self.ids))
        return [rows, *(add("Mul", add(wave, angles), gain) for wave in ("Cos", "Sin"))]

    def inside(self, layer: Any) -> Builder:
        """Return the builder, which from now on names its nodes for this layer."""
        self.end.metadata_props[LAYER] = self.paths[layer]
        return self.add

    def _weight(self, parameter: Any) -> ir.Value:
        return self.add.constant(
            parameter.numpy(), f"{self.end.metadata_props[LAYER]}.{'bias' if parameter.ndim == 1 else 'weight'}"
        )

    def look_up(self, table: Any, ids: ir.Value) -> ir.Value:
        return self.inside(table)("Gather", self.weight(table.weight), ids)

    def linear(self, layer: Any, x: ir.Value) -> ir.Value:
        add = self.inside(layer)
        weight = self.weight(layer.weight)
        y = add("MatMul", x, weight if isinstance(layer, Conv1D) else add("Transpose", weight, perm=[1, 0]))
        return y if layer.bias is None else add("Add", y, self.weight(layer.bias))

    def norm(self, layer: Any, x: ir.Value) -> ir.Value:
        add = self.inside(layer)
        gain = layer.weight.numpy() + np.float32(self.config.model_type == "gemma3_text")
        if self.config.model_type == "gpt2":
            return add("LayerNormalization", x, gain, layer.bias.numpy(), epsilon=layer.eps)
        mean_square = add("ReduceMean", add("Pow", x, np.float32(2)), [-1])  # the runtime fuses these six nodes
        return add(
            "Mul", add("Div", x, add("Sqrt", add("Add", mean_square, np.float32(self.config.rms_norm_eps)))), gain
        )

    def activate(self, name: str, x: ir.Value) -> ir.Value:
        if name in ("silu", "swish"):
            return self.add("Mul", x, self.add("Sigmoid", x))
        if name not in GELU:
            raise NotImplementedError(f"It has no {name} activation.")
        return self.add("Gelu", x, approximate=GELU[name])
