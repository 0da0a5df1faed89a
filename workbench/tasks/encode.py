"""The stage that turns texts into tokens."""

import inspect
import statistics
from pathlib import Path
from typing import Any
from zlib import crc32

import transformers

from workbench.run import Fault, Finding, Source
from workbench.tasks import TASKS
from workbench.tasks.examples import Examples
from workbench.tasks.hub import has_tokenizer
from workbench.tasks.tokens import Tokens

MAX_LENGTH = 4096
COUNTS_FROM_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")


def load_tokenizer(folder: Path) -> Any:
    fix = "Save the model's own tokenizer there with tokenizer.save_pretrained()."
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise Fault("config-mismatch", f"The tokenizer does not load: {error}", fix, str(folder)) from error
    # With no vocabulary file, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise Fault("config-mismatch", "The folder holds no tokenizer vocabulary.", fix, str(folder))
    return tokenizer


def padding_id(config: Any) -> int:
    """A model with no padding token is padded with its end-of-text token."""
    ids = (getattr(config, name, None) for name in ("pad_token_id", "eos_token_id"))
    return next((value for value in ids if isinstance(value, int)), 0)


def sparse_from(config: Any) -> int | None:
    """The shortest length at which block-sparse attention is in use. Below it, BigBird attends in full."""
    if getattr(config, "attention_type", None) != "block_sparse":
        return None
    return (5 + 2 * config.num_random_blocks) * config.block_size + 1


def encode(folder: Path, task: str, examples: Examples) -> tuple[Tokens, int]:
    """The tokens, and how many texts were cut to the model's longest input."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    limit = min(getattr(config, "max_position_embeddings", None) or MAX_LENGTH, MAX_LENGTH + 2)
    if config.model_type in COUNTS_FROM_PADDING:
        limit -= (config.pad_token_id or 0) + 1
    limit = min(limit, MAX_LENGTH)
    if TASKS[task].reads_meaning or has_tokenizer(folder):
        tokenizer = load_tokenizer(folder)
        limit = min(limit, tokenizer.model_max_length)
        if len(tokenizer) > getattr(config, "vocab_size", len(tokenizer)):
            raise Fault(
                "config-mismatch",
                f"The tokenizer has {len(tokenizer):,} tokens, but vocab_size is {config.vocab_size:,}.",
                "Use the tokenizer that the model was trained with.",
                str(folder),
            )
        options = {"truncation": True, "max_length": limit, "return_attention_mask": True}
        encoded = tokenizer(examples.texts, examples.pairs, **options)
        cut = sum(bool(encoding.overflowing) for encoding in encoded.encodings or ())
    else:
        encoded, cut = _arbitrary_ids(examples.texts, config.vocab_size, limit), 0

    model_class = getattr(transformers, TASKS[task].auto_class)._model_mapping[type(config)]
    names = [name for name in encoded if name in inspect.signature(model_class.forward).parameters]
    rows = [{name: encoded[name][index] for name in names} for index in range(len(examples.texts))]
    shapes: dict[str, Any] = {"max_length": limit, "second_type": getattr(config, "type_vocab_size", 0) > 1}
    if (sparse := sparse_from(config)) and sparse <= limit:
        shapes["example_length"] = min(sparse - 1 + config.block_size, limit)
    return Tokens(rows=rows, pad_id=padding_id(config), **shapes), cut


def _arbitrary_ids(texts: list[str], vocabulary: int, limit: int) -> dict[str, list[list[int]]]:
    """An id for each word, clear of the special ones, for a bare encoder that came without a tokenizer."""
    ids = [
        [vocabulary - 1 - crc32(word.encode()) % (vocabulary // 2) for word in text.split()[:limit]] for text in texts
    ]
    fills = {"token_type_ids": 0, "attention_mask": 1}
    return {"input_ids": ids} | {name: [[fill] * len(row) for row in ids] for name, fill in fills.items()}


def tokenize(out: Path, model: Source, task: str, rows: Path) -> dict[str, Any]:
    tokens, cut = encode(model.folder, task, Examples.load(rows))
    tokens.save(out)
    note = Finding(code="data", severity="info", message=f"{cut:,} texts were cut to {tokens.max_length} tokens.")
    return {
        "typical_length": statistics.median_high(tokens.lengths),
        "longest": max(tokens.lengths),
        "max_length": tokens.max_length,
        "tokens": sum(tokens.lengths),
        "findings": [note] if cut else [],
    }
