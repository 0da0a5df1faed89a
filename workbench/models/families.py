"""Where each family of models keeps its heads and neurons. Paths start at a transformer block."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch


@dataclass(frozen=True)
class Part:
    """A sub-layer: projections that make units, and one that mixes the units into the residual stream."""

    makers: tuple[str, ...]
    """Layers and biases with one slice for each unit. Those that a model lacks are passed over."""
    mixer: str
    stream: str | None
    """The module whose input the mixer's output is added to."""
    stacked: int = 1
    """Query, key and value in one layer, one whole after the other."""
    resize: Callable[[Any, list[int], int], None] | None = None
    """Tells the block which heads are left, and their size."""


@dataclass(frozen=True)
class Family:
    attention: Part | None
    feed_forward: Part


def _counts(path: str) -> Callable[[Any, list[int], int], None]:
    def resize(block: Any, kept: list[int], size: int) -> None:
        module, heads = block.get_submodule(path), len(kept)
        sizes = {"all_head_size": heads * size, "split_size": heads * size}
        for name, value in (dict.fromkeys(("num_attention_heads", "n_heads", "num_heads"), heads) | sizes).items():
            if hasattr(module, name):
                setattr(module, name, value)

    return resize


def _resize_mpnet(block: Any, kept: list[int], size: int) -> None:
    """All layers share one position bias, with a slice for each original head."""
    _counts("attention.attn")(block, kept, size)
    block.attention.attn.register_forward_pre_hook(lambda _, args: (*args[:2], args[2][:, kept]))


def _resize_bigbird(block: Any, kept: list[int], size: int) -> None:
    """On a short input BigBird swaps in a new attention module, with the config's number of heads."""
    block.register_forward_pre_hook(lambda module, _: _counts("attention.self")(module, kept, size))


def _bert_attention(*names: str) -> Part:
    makers = tuple(f"attention.self.{name}" for name in names)
    return Part(makers, "attention.output.dense", "attention", resize=_counts("attention.self"))


_BERT_ATTENTION = _bert_attention("query", "key", "value")
_BERT_FFN = Part(("intermediate.dense",), "output.dense", "intermediate")
_BERT = Family(_BERT_ATTENTION, _BERT_FFN)

FAMILIES = {
    # MiniLM checkpoints are of the types bert and xlm-roberta.
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "electra"), _BERT),
    "big_bird": Family(replace(_BERT_ATTENTION, resize=_resize_bigbird), _BERT_FFN),
    "deberta": Family(_bert_attention("in_proj", "q_bias", "v_bias", "pos_proj", "pos_q_proj"), _BERT_FFN),
    "deberta-v2": Family(
        _bert_attention("query_proj", "key_proj", "value_proj", "pos_key_proj", "pos_query_proj"), _BERT_FFN
    ),
    "distilbert": Family(
        Part(
            ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
            "attention.out_lin",
            "attention",
            resize=_counts("attention"),
        ),
        Part(("ffn.lin1",), "ffn.lin2", "ffn"),
    ),
    "mpnet": Family(
        Part(
            ("attention.attn.q", "attention.attn.k", "attention.attn.v"),
            "attention.attn.o",
            "attention",
            resize=_resize_mpnet,
        ),
        _BERT_FFN,
    ),
    "albert": Family(
        Part(
            ("attention.query", "attention.key", "attention.value"),
            "attention.dense",
            "attention",
            resize=_counts("attention"),
        ),
        Part(("ffn",), "ffn_output", "ffn"),
    ),
    "gpt2": Family(
        Part(("attn.c_attn",), "attn.c_proj", "ln_1", stacked=3, resize=_counts("attn")),
        Part(("mlp.c_fc",), "mlp.c_proj", "ln_2"),
    ),
}


def guess(block: torch.nn.Module, width: int) -> Family | None:
    """For an unknown family: a feed-forward is the one layer that narrows to `width` and those that widen to it."""
    linears = {name: module for name, module in block.named_modules() if isinstance(module, torch.nn.Linear)}
    mixers = [name for name, layer in linears.items() if layer.out_features == width < layer.in_features]
    if len(mixers) != 1:
        return None
    shape = (linears[mixers[0]].in_features, width)
    makers = tuple(name for name, layer in linears.items() if layer.weight.shape == shape)
    return Family(None, Part(makers, mixers[0], None)) if makers else None
