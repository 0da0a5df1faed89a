"""Makes attention heads smaller, in the encoders whose heads are plain products of queries, keys and values."""

from typing import Any, NamedTuple

import torch
from torch import nn

from workbench.models.stream import Basis
from workbench.models.structure import assign

PROJECTIONS = (("query", "key", "value"), ("q_lin", "k_lin", "v_lin"), ("q", "k", "v"))


class Attention(NamedTuple):
    """An attention module, the `owner`, and its four linear layers."""

    owner: Any
    query: Any
    key: Any
    value: Any
    output: Any

    @property
    def head_size(self) -> int:
        return self.owner.attention_head_size

    def set_size(self, size: int) -> None:
        self.owner.attention_head_size = size
        self.owner.all_head_size = len(self.query.weight)

    def change_basis(self, key_bases: list[Basis], value_bases: list[Basis]) -> None:
        """Store each head's keys and values encoded. The queries and the output projection take over the decoding."""
        keys = _all_heads(key_bases)
        values = _all_heads(value_bases)
        size = len(key_bases[0].encode)
        query_change = keys.decode.T
        if not hasattr(self.owner, "scaling"):  # it divides its scores by the root of the new size
            query_change = query_change * (size / self.head_size) ** 0.5
        for layer, change in ((self.query, query_change), (self.key, keys.encode), (self.value, values.encode)):
            assign(layer, change @ layer.weight.data, change @ layer.bias.data)
        assign(self.output, self.output.weight.data @ values.decode, None)
        self.set_size(size)


def _all_heads(bases: list[Basis]) -> Basis:
    """Return the basis of all the heads side by side, from one for each head."""
    encode = torch.block_diag(*(basis.encode for basis in bases))
    decode = torch.block_diag(*(basis.decode for basis in bases))
    return Basis(encode.float(), decode.float())


def attentions(model: Any) -> list[Attention]:
    """Return the attentions whose heads can be made smaller. Rotary and learned relative positions rule that out."""
    linears = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    found = []
    for owner in model.modules():
        if not hasattr(owner, "attention_head_size") or hasattr(owner, "distance_embedding"):
            continue
        for names in PROJECTIONS:
            if hasattr(owner, names[0]):
                query, key, value = (owner.get_submodule(name) for name in names)
                output = linears[linears.index(value) + 1]
                found.append(Attention(owner, query, key, value, output))
    return found
