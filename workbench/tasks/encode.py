"""The stage that turns texts into tokens."""

import inspect
import statistics
from pathlib import Path
from typing import Any

import transformers

from workbench.run import Fault, Finding, Source
from workbench.tasks import TASKS
from workbench.tasks.examples import Examples
from workbench.tasks.tokens import FILE, Tokens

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


def encode(folder: Path, task: str, examples: Examples) -> tuple[Tokens, int]:
    """The tokens, and how many texts were cut to the model's longest input."""
    tokenizer = load_tokenizer(folder)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    positions = getattr(config, "max_position_embeddings", None) or MAX_LENGTH
    if config.model_type in COUNTS_FROM_PADDING:
        positions -= (config.pad_token_id or 0) + 1
    limit = min(positions, tokenizer.model_max_length, MAX_LENGTH)
    if len(tokenizer) > getattr(config, "vocab_size", len(tokenizer)):
        raise Fault(
            "config-mismatch",
            f"The tokenizer has {len(tokenizer):,} tokens, but vocab_size is {config.vocab_size:,}.",
            "Use the tokenizer that the model was trained with.",
            str(folder),
        )

    encoded = tokenizer(examples.texts, examples.pairs, truncation=True, max_length=limit, return_attention_mask=True)
    model_class = getattr(transformers, TASKS[task].auto_class)._model_mapping[type(config)]
    names = [name for name in encoded if name in inspect.signature(model_class.forward).parameters]
    rows = [{name: encoded[name][index] for name in names} for index in range(len(examples.texts))]
    return Tokens(rows=rows, pad_id=padding_id(config), max_length=limit), sum(
        bool(e.overflowing) for e in encoded.encodings or ()
    )


def tokenize(out: Path, model: Source, task: str, rows: Path) -> dict[str, Any]:
    tokens, cut = encode(model.folder, task, Examples.load(rows))
    (out / FILE).write_text(tokens.model_dump_json())
    note = Finding(code="data", severity="info", message=f"{cut:,} texts were cut to {tokens.max_length} tokens.")
    return {
        "typical_length": statistics.median_high(tokens.lengths),
        "max_length": tokens.max_length,
        "tokens": sum(tokens.lengths),
        "findings": [note] if cut else [],
    }
