"""Makes attention heads smaller, in the encoders whose heads are plain products of queries, keys and values."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.models.structure import assign

PROJECTIONS = (("query", "key", "value"), ("q_lin", "k_lin", "v_lin"), ("q", "k", "v"))
Bases = list[tuple[Tensor, Tensor]]
"""For each head, the matrix that encodes a vector in fewer numbers, and the one that decodes it."""


class Attention(NamedTuple):
    owner: Any
    query: Any
    key: Any
    value: Any
    output: Any

    def set_size(self, size: int) -> None:
        self.owner.attention_head_size = size
        self.owner.all_head_size = len(self.query.weight)

    def rebase(self, keys: Bases, values: Bases) -> None:
        """Store each head's keys and values encoded. The queries and the output projection take over the decoding."""
        (encode_keys, decode_keys), (encode_values, decode_values) = (
            [torch.block_diag(*each).float() for each in zip(*bases, strict=True)] for bases in (keys, values)
        )
        size = len(keys[0][0])
        if not hasattr(self.owner, "scaling"):  # it divides its scores by the root of the new size
            decode_keys *= (size / self.owner.attention_head_size) ** 0.5
        for layer, change in ((self.query, decode_keys.T), (self.key, encode_keys), (self.value, encode_values)):
            assign(layer, change @ layer.weight.data, change @ layer.bias.data)
        assign(self.output, self.output.weight.data @ decode_values, None)
        self.set_size(size)


def attentions(model: Any) -> list[Attention]:
    """Return the attentions whose heads can be made smaller. Rotary and learned relative positions rule that out."""
    linears = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    owners = [x for x in model.modules() if hasattr(x, "attention_head_size") and not hasattr(x, "distance_embedding")]
    found = [[x, *map(x.get_submodule, names)] for x in owners for names in PROJECTIONS if hasattr(x, names[0])]
    return [Attention._make([*parts, linears[linears.index(parts[-1]) + 1]]) for parts in found]
