"""Changes that let a model be traced and keep its outputs. They last only as long as the export does.

So the model that an export is verified against never has them, and a wrong rewrite cannot go unnoticed.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from workbench.targets.onnx import experts, operators

OPSET = 20


@contextmanager
def exportable(model: torch.nn.Module) -> Iterator[None]:
    with ExitStack() as changes:
        changes.enter_context(operators.antialiasing(OPSET))
        for layer in model.modules():
            if experts.holds_experts(layer):
                changes.enter_context(experts.one_by_one(layer))
            if getattr(layer, "rope_type", None) == "longrope":
                changes.enter_context(_choosing_frequencies(layer))
        changes.enter_context(operators.PlainOperators())
        yield


@contextmanager
def _choosing_frequencies(rotary: Any) -> Iterator[None]:
    """LongRoPE has one set of frequencies for short texts and one for long ones, and the graph must choose too.

    transformers writes its choice into a buffer, which a graph cannot do.
    """
    threshold = rotary.config.rope_parameters["original_max_position_embeddings"]
    short = rotary.original_inv_freq
    long, _ = ROPE_INIT_FUNCTIONS["longrope"](rotary.config, seq_len=threshold + 1)
    own_forward = rotary.forward

    def forward(x: Tensor, position_ids: Tensor) -> Any:
        frequencies = torch.where(position_ids.max() >= threshold, long, short)
        with mock.patch.dict(rotary._buffers, inv_freq=frequencies), mock.patch.object(rotary, "rope_type", "default"):
            return own_forward(x, position_ids)

    with mock.patch.object(rotary, "forward", forward):
        yield
