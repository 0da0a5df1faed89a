"""A mixture-of-experts layer in a form whose trace is right for any routing.

transformers keeps all experts' weights in one tensor, and loops over those that the tokens chose. A trace would keep
the example's choice. Here every expert is in the graph with matrices of its own, which the quantizers can find, and
is given just the tokens that were routed to it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor


def holds_experts(layer: torch.nn.Module) -> bool:
    """Return whether the layer follows transformers' interface for experts."""
    return all(hasattr(layer, name) for name in ("has_gate", "has_bias", "is_transposed", "down_proj"))


@contextmanager
def one_by_one(experts: Any) -> Iterator[None]:
    """Give each expert's slice of the weights a name, as in `down_proj_3`, and run the layer with `mix`."""
    slices = {}
    for name, stacked in experts.named_parameters(recurse=False):
        for index, weight in enumerate(stacked):
            slices[f"{name}_{index}"] = torch.nn.Parameter(weight, requires_grad=False)
    with mock.patch.dict(experts._parameters, slices), mock.patch.object(experts, "forward", partial(mix, experts)):
        yield


def mix(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Return the weighted sum of each token's experts. The states are (tokens, width), and the others (tokens, k)."""
    # Every expert also reads the first token, with a weight of 0 if it was not chosen, so no product is ever empty.
    is_first = torch.arange(hidden_states.shape[0]) == 0
    all_tokens = []
    all_outputs = []
    for index in range(_count(experts)):
        chosen = top_k_index == index
        weights = torch.where(chosen, top_k_weights, 0.0).sum(dim=1, keepdim=True)  # (tokens, 1)
        tokens = torch.nonzero(chosen.any(dim=1) | is_first).flatten()
        all_tokens.append(tokens)
        all_outputs.append(_expert(experts, index, hidden_states[tokens]) * weights[tokens])
    outputs = torch.cat(all_outputs)
    rows = torch.cat(all_tokens).unsqueeze(1).expand_as(outputs)
    return torch.zeros_like(hidden_states).scatter_add(0, rows, outputs)


def _count(experts: Any) -> int:
    return int(experts.down_proj.shape[0])


def _expert(experts: Any, index: int, x: Tensor) -> Tensor:
    if experts.has_gate:
        hidden = experts._apply_gate(_project(experts, "gate_up_proj", index, x))
    else:
        hidden = experts.act_fn(_project(experts, "up_proj", index, x))
    output = _project(experts, "down_proj", index, hidden)
    if getattr(experts, "has_post_expert_norm", False):
        output = experts._apply_post_expert_norm(output, torch.full_like(x[:, 0], index, dtype=torch.int64))
    return output


def _project(experts: Any, name: str, index: int, x: Tensor) -> Tensor:
    weight = getattr(experts, f"{name}_{index}")
    product = x @ (weight if experts.is_transposed else weight.t())
    return product + getattr(experts, f"{name}_bias_{index}") if experts.has_bias else product
