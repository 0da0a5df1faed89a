"""Where the classic families keep their heads and neurons. Paths start at a block. `discovery` finds the others'."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Part:
    """The paths of a sub-layer: input projections that compute its units, and the output projection that mixes them."""

    in_projs: tuple[str, ...]
    """The input projections and biases, with one slice for each unit. Those that a model lacks are skipped."""
    out_proj: str
    stream: str | None
    """The module whose input the output projection's result is added to."""
    layouts: tuple[str, ...] = ()
    """For each input projection, the runs of rows that it holds end to end. "u", the default, has a slice for each
    unit, and "g" one for each group of heads that share a key and a value. Stacked query, key and value are "ugg"."""
    resize: Callable[[Any, list[int], int], None] | None = None
    """Tells the block which heads are left, and their size."""
    size: int = 0
    """The columns in a unit. Only a discovered part has this field and the following ones."""
    heads: bool = False
    tokens_first: bool = False
    """Whether the block's tensors are tokens by texts, and not texts by tokens."""


@dataclass(frozen=True)
class Family:
    attention: Part
    feed_forward: Part


def _head_count_setter(path: str) -> Callable[[Any, list[int], int], None]:
    def resize(block: Any, kept: list[int], size: int) -> None:
        module = block.get_submodule(path)
        heads = len(kept)
        sizes = {"all_head_size": heads * size, "split_size": heads * size}
        for name, value in (dict.fromkeys(("num_attention_heads", "n_heads", "num_heads"), heads) | sizes).items():
            if hasattr(module, name):
                setattr(module, name, value)

    return resize


def _resize_mpnet(block: Any, kept: list[int], size: int) -> None:
    """Set MPNet's head count and slice its position bias, which all layers share, to the heads that are kept."""
    _head_count_setter("attention.attn")(block, kept, size)
    block.attention.attn.register_forward_pre_hook(lambda _, args: (*args[:2], args[2][:, kept]))


def _resize_bigbird(block: Any, kept: list[int], size: int) -> None:
    """Set the head count before each call: on a short input BigBird swaps in an attention with the config's count."""
    block.register_forward_pre_hook(lambda module, _: _head_count_setter("attention.self")(module, kept, size))


def _attention(path: str, in_projs: tuple[str, ...], out_proj: str) -> Part:
    """Describe an attention whose input projections and head count are in the module at `path`."""
    return Part(tuple(f"{path}.{name}" for name in in_projs), out_proj, "attention", resize=_head_count_setter(path))


def _bert_attention(*in_projs: str) -> Part:
    return _attention("attention.self", in_projs, "attention.output.dense")


_BERT_ATTENTION = _bert_attention("query", "key", "value")
_DEBERTA_V2_ATTENTION = _bert_attention("query_proj", "key_proj", "value_proj", "pos_key_proj", "pos_query_proj")
_DISTILBERT_ATTENTION = _attention("attention", ("q_lin", "k_lin", "v_lin"), "attention.out_lin")
_MPNET_ATTENTION = _attention("attention.attn", ("q", "k", "v"), "attention.attn.o")
_ALBERT_ATTENTION = _attention("attention", ("query", "key", "value"), "attention.dense")
_BERT_FFN = Part(("intermediate.dense",), "output.dense", "intermediate")
_BERT = Family(_BERT_ATTENTION, _BERT_FFN)

FAMILIES = {
    # MiniLM checkpoints are of the types bert and xlm-roberta.
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "electra"), _BERT),
    "big_bird": Family(replace(_BERT_ATTENTION, resize=_resize_bigbird), _BERT_FFN),
    "deberta": Family(_bert_attention("in_proj", "q_bias", "v_bias", "pos_proj", "pos_q_proj"), _BERT_FFN),
    "deberta-v2": Family(_DEBERTA_V2_ATTENTION, _BERT_FFN),
    "distilbert": Family(_DISTILBERT_ATTENTION, Part(("ffn.lin1",), "ffn.lin2", "ffn")),
    "mpnet": Family(replace(_MPNET_ATTENTION, resize=_resize_mpnet), _BERT_FFN),
    "albert": Family(_ALBERT_ATTENTION, Part(("ffn",), "ffn_output", "ffn")),
    "gpt2": Family(
        Part(("attn.c_attn",), "attn.c_proj", "ln_1", ("uuu",), resize=_head_count_setter("attn")),
        Part(("mlp.c_fc",), "mlp.c_proj", "ln_2"),
    ),
}
