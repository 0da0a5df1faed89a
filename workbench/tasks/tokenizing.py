"""Turns texts into tokens with the model's own tokenizer. Importing this takes seconds, so it is done in a worker."""

import inspect
from pathlib import Path
from typing import Any, Protocol
from zlib import crc32

import numpy as np
import transformers

from workbench.core import Examples, Fault, Source, WorkbenchError
from workbench.tasks.config import POOLING, has_tokenizer, padding_id, read_config, sparse_from
from workbench.tasks.tokens import KEY, Tokens

MAX_LENGTH = 4096
CHUNK_ROWS = 128
COUNTS_FROM_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")


class Tokenizes(Protocol):
    """What tokenizing needs to know of a text task."""

    name: str
    auto_class: str
    longest: int
    reads_meaning: bool

    def tokenize(self, tokenizer: Any, examples: Examples, limit: int) -> Any: ...


def load_tokenizer(folder: Path) -> Any:
    fix = "Name the base model's tokenizer with tokenizer= or --tokenizer, or save it in the folder."
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise Fault("config-mismatch", f"The tokenizer does not load: {error}", fix, str(folder)) from error
    # With no vocabulary file, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        message = "The folder holds no tokenizer, as often with a Trainer's checkpoint."
        raise Fault("config-mismatch", message, fix, str(folder))
    return tokenizer


def tokenize(model: Source, task: Tokenizes, examples: Examples) -> tuple[Tokens, int]:
    """Return the tokens, and how many texts were cut to the model's longest input."""
    if (kind := read_config(model.folder).get("model_type")) not in transformers.CONFIG_MAPPING:
        raise WorkbenchError(
            f"{model.name} is of the type {kind!r}, which transformers does not know, and a model's own code is never "
            "run here. Load it yourself, and give it as a module with example_inputs."
        )
    config = transformers.AutoConfig.from_pretrained(model.folder, trust_remote_code=False)
    folder, classes = model.tokenizer_folder, getattr(transformers, task.auto_class)._model_mapping
    if type(config) not in classes:
        raise WorkbenchError(f"transformers has no {config.model_type} model for {task.name}. Choose another task.")
    limit = min(getattr(config, "max_position_embeddings", None) or MAX_LENGTH, MAX_LENGTH + 2)
    if config.model_type in COUNTS_FROM_PADDING:
        limit -= (config.pad_token_id or 0) + 1
    stated = [step.get("max_seq_length") for step in read_config(model.folder).get(POOLING, ())]
    limit, tokenizer = min(limit, task.longest, *filter(None, stated)), None
    if task.reads_meaning or has_tokenizer(folder):
        tokenizer = load_tokenizer(folder)
        limit = min(limit, tokenizer.model_max_length)
        if len(tokenizer) > getattr(config, "vocab_size", len(tokenizer)):
            message = f"The tokenizer has {len(tokenizer):,} tokens, but vocab_size is {config.vocab_size:,}."
            raise Fault("config-mismatch", message, "Use the tokenizer that the model was trained with.", str(folder))

    takes, rows, cut = {KEY, *inspect.signature(classes[type(config)].forward).parameters}, [], 0
    for start in range(0, len(examples.texts), CHUNK_ROWS):
        chunk = examples.take(range(start, min(start + CHUNK_ROWS, len(examples.texts))))
        if tokenizer is None:
            encoded: Any = _arbitrary_ids(chunk.texts, config.vocab_size, limit)
        else:
            encoded = task.tokenize(tokenizer, chunk, limit)
            cut += sum(bool(encoding.overflowing) for encoding in encoded.encodings or ())
        names = [name for name in encoded if name in takes]
        for index in range(len(encoded["input_ids"])):
            rows.append({name: np.array(encoded[name][index], np.int32) for name in names})
    shapes: dict[str, Any] = {"max_length": limit, "second_type": getattr(config, "type_vocab_size", 0) > 1}
    if (sparse := sparse_from(config)) and sparse <= limit:
        shapes["example_length"] = min(sparse - 1 + config.block_size, limit)
    return Tokens(rows=rows, pad_id=padding_id(config), **shapes), cut


def _arbitrary_ids(texts: list[str], vocabulary: int, limit: int) -> dict[str, list[list[int]]]:
    """Return an arbitrary id for each word, avoiding the special ids, for an encoder that has no tokenizer."""
    rows = [text.split()[:limit] for text in texts]
    ids = [[vocabulary - 1 - crc32(word.encode()) % (vocabulary // 2) for word in words] for words in rows]
    fills = {"token_type_ids": 0, "attention_mask": 1}
    return {"input_ids": ids} | {name: [[fill] * len(row) for row in ids] for name, fill in fills.items()}
