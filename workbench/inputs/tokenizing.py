"""Turns texts into tokens with the model's own tokenizer. Importing this takes seconds, so it is done in a worker."""

import inspect
import json
from functools import partial
from pathlib import Path
from typing import Any, Protocol
from zlib import crc32

import numpy as np
import transformers
from tokenizers import normalizers

from workbench.checkpoints.config import encoder_step, has_tokenizer, padding_id, read_config, sparse_from
from workbench.core import Examples, Fault, Source, WorkbenchError
from workbench.inputs.probing import probe_lengths
from workbench.inputs.tokens import KEY, Passages, Row, Tokens
from workbench.read_input import chat_ids, uses_chat_template

MAX_LENGTH = 4096
SETTINGS = "tokenizer_config.json"
CHUNK_ROWS = 128
MAX_SPARE_TOKENS = 16
"""A tokenizer may have a few special tokens that the model lacks, as Gemma 3's has one for pictures."""
OWN_TOKENIZER = "Use the tokenizer that the model was trained with."
COUNTS_FROM_PADDING = (
    "camembert", "data2vec-text", "esm", "ibert", "longformer", "luke", "mpnet", "roberta", "roberta-prelayernorm",
    "xlm-roberta", "xlm-roberta-xl", "xmod",
)  # fmt: skip


class Tokenizes(Protocol):
    """What tokenizing needs to know of a reader of text."""

    longest: int
    reads_meaning: bool

    def as_read(self, examples: Examples, config: Any) -> list[Passages]: ...

    def tokenize(self, tokenizer: Any, examples: Examples, limit: int) -> Any: ...


def load_tokenizer(model: Source) -> Any:
    """Return the model's tokenizer, set up as sentence-transformers would where the model is one of its own."""
    folder = model.tokenizer_folder
    step = encoder_step(read_config(model.folder))
    fix = "Name the base model's tokenizer with tokenizer= or --tokenizer, or save it in the folder."
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise Fault("config-mismatch", f"The tokenizer does not load: {error}", fix, str(folder)) from error
    # With no vocabulary file, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        message = "The folder holds no tokenizer, as often with a Trainer's checkpoint."
        raise Fault("config-mismatch", message, fix, str(folder))
    stated = _text_options(step).get("max_length") or step.get("max_seq_length")
    tokenizer.model_max_length = stated or tokenizer.model_max_length
    if step.get("do_lower_case"):
        backend = tokenizer.backend_tokenizer
        own_steps = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own_steps])
    return tokenizer


def _text_options(step: dict[str, Any]) -> dict[str, Any]:
    return dict(step.get("processing_kwargs", {}).get("text", {}))


def save_tokenizer(model: Source, tokens: Any, folder: Path) -> None:
    """Write the tokenizer so that every library that loads it cuts and pads a text as was done here."""
    tokenizer = load_tokenizer(model)
    tokenizer.model_max_length = tokens.accepted_length or tokenizer.model_max_length
    tokenizer.padding_side = "left" if tokens.pads_left else tokenizer.padding_side
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend:
        backend.no_padding()
        backend.no_truncation()
        if tokens.accepted_length:
            backend.enable_truncation(tokens.accepted_length, direction=tokenizer.truncation_side)
    settings = _save_for_optimum(tokenizer, folder)
    # In transformers 4, a class such as Llama's chooses its start and end tokens anew, where the plain one does not.
    # A class that gives token types is kept, because transformers.js tells by the class whether to give them.
    if settings.get("tokenizer_class") == "TokenizersBackend" or (backend and "token_type_ids" not in tokens.names):
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings = {name: value for name, value in settings.items() if name not in ("add_bos_token", "add_eos_token")}
    settings |= {"model_input_names": tokens.names, "padding_side": tokenizer.padding_side}
    settings["truncation_side"] = tokenizer.truncation_side
    (folder / SETTINGS).write_text(json.dumps(settings, indent=2))


def save_whole_tokenizer(model: Source, folder: Path) -> None:
    """Write the tokenizer with its own class, which for Whisper and SigLIP does more than its files say."""
    settings = _save_for_optimum(load_tokenizer(model), folder)
    (folder / SETTINGS).write_text(json.dumps(settings, indent=2))


def _save_for_optimum(tokenizer: Any, folder: Path) -> dict[str, Any]:
    """Write the tokenizer, and return its settings by their names in transformers 4, which Optimum needs."""
    tokenizer.save_pretrained(folder)
    settings = dict(json.loads((folder / SETTINGS).read_bytes()))
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return settings


def tokenize(model: Source, auto_class: str, reader: Tokenizes, examples: Examples) -> tuple[Tokens, int]:
    """Return the tokens, and how many texts were cut to the model's longest input."""
    kind = read_config(model.folder).get("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        raise WorkbenchError(
            f"{model.name} is of the type {kind!r}, which transformers does not know, and a model's own code is never "
            "run here. Load it yourself, and give it as a module with example_inputs."
        )
    config = transformers.AutoConfig.from_pretrained(model.folder, trust_remote_code=False)
    folder = model.tokenizer_folder
    classes = getattr(transformers, auto_class)._model_mapping
    if type(config) not in classes:
        raise WorkbenchError(f"transformers has no {auto_class} for a {config.model_type} model. Choose another task.")
    vocabulary = config.get_text_config().vocab_size
    tokenizer = None
    if reader.reads_meaning or has_tokenizer(folder):
        tokenizer = load_tokenizer(model)
        if len(tokenizer) > vocabulary + MAX_SPARE_TOKENS:
            message = f"The tokenizer has {len(tokenizer):,} tokens, but vocab_size is {vocabulary:,}."
            raise Fault("config-mismatch", message, OWN_TOKENIZER, str(folder))
    accepted = _accepted_length(config, tokenizer)
    limit = min(accepted or MAX_LENGTH, reader.longest)
    takes = {KEY, *inspect.signature(_model_class(classes, config).forward).parameters}
    step = encoder_step(read_config(model.folder))
    rows = []
    cut = 0
    for passages in reader.as_read(examples, read_config(model.folder)):
        own_length = None if "max_length" in _text_options(step) else passages.length
        length = min(own_length, positions_of(config) or MAX_LENGTH) if own_length else limit
        count = len(passages.examples.texts)
        for start in range(0, count, CHUNK_ROWS):
            chunk = passages.examples.take(range(start, min(start + CHUNK_ROWS, count)))
            if tokenizer is None:
                encoded: Any = _arbitrary_ids(chunk.texts, vocabulary, length)
            elif uses_chat_template(step):
                encoded = _as_chats(tokenizer, step, passages.prompt, chunk, length)
                cut += sum(len(ids) == length for ids in encoded["input_ids"])
            else:
                prompted = chunk.model_copy(update={"texts": [passages.prompt + text for text in chunk.texts]})
                adds_special = _text_options(step).get("add_special_tokens", True)
                encode = tokenizer if adds_special else _without_special_tokens(tokenizer)
                encoded = reader.tokenize(encode, prompted, length)
                encodings = getattr(encoded, "encodings", None) or ()
                cut += sum(bool(encoding.overflowing) for encoding in encodings)
            names = [name for name in encoded if name in takes]
            for index in range(len(encoded["input_ids"])):
                rows.append({name: np.array(encoded[name][index], np.int32) for name in names})
    if tokenizer:
        _check_ids(rows, tokenizer, vocabulary, folder)
    classifies = auto_class.endswith("SequenceClassification")
    tokenizer_pads_left = tokenizer.padding_side == "left" if tokenizer else False
    writes = auto_class.endswith("CausalLM")
    shapes: dict[str, Any] = {
        "max_length": limit,
        "accepted_length": accepted,
        "probe_lengths": probe_lengths(config.to_dict(), limit, vocabulary if auto_class.endswith("LM") else 1),
        "second_type": getattr(config, "type_vocab_size", 0) > 1,
        "vocabulary": vocabulary,
        "special_ids": tuple(tokenizer.all_special_ids) if tokenizer else (),
        "pads_left": classifies and getattr(config, "summary_type", None) == "last",
        "end_id": config.eos_token_id if classifies and getattr(config, "is_encoder_decoder", False) else None,
        # A model that writes is given its positions when it is padded on the left, and its cache is checked so.
        "also_left": tokenizer_pads_left and getattr(config, "pad_token_id", None) is not None and not writes,
    }
    sparse = sparse_from(config)
    if sparse and sparse <= limit:
        shapes["example_length"] = min(sparse - 1 + config.block_size, limit)
    return Tokens(rows=rows, pad_id=padding_id(config), **shapes), cut


def _check_ids(rows: list[Row], tokenizer: Any, vocabulary: int, folder: Path) -> None:
    """Raise a fault if a text holds a token that the model has no embedding for."""
    highest = max(int(row["input_ids"].max(initial=0)) for row in rows)
    if highest >= vocabulary:
        token = tokenizer.convert_ids_to_tokens(highest)
        message = f"A text holds the token {token!r}, whose id {highest:,} is beyond "
        message += f"the embedding table of {vocabulary:,} rows."
        raise Fault("config-mismatch", message, f"{OWN_TOKENIZER} Or resize the model's embeddings.", str(folder))


def _model_class(classes: Any, config: Any) -> Any:
    """Return the class for a config. A few families, such as Funnel, list two, which take the same inputs."""
    found = classes[type(config)]
    return found[0] if isinstance(found, tuple | list) else found


def _without_special_tokens(tokenizer: Any) -> Any:
    return partial(tokenizer, add_special_tokens=False)


def _as_chats(tokenizer: Any, step: dict[str, Any], prompt: str, examples: Examples, limit: int) -> dict[str, Any]:
    columns = [examples.texts, examples.pairs] if examples.pairs else [examples.texts]
    rows = zip(*columns, strict=True)
    ids = [chat_ids(tokenizer, step, prompt, texts, limit) for texts in rows]
    return {"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids]}


def positions_of(config: Any) -> int | None:
    """Return the most tokens that the model has positions for, or None if it has no such limit."""
    positions = getattr(config, "max_position_embeddings", None) or 0  # XLNet has no limit, and says -1
    if positions > 0 and config.model_type in COUNTS_FROM_PADDING:
        positions -= (config.pad_token_id or 0) + 1
    return positions if positions > 0 else None


def _accepted_length(config: Any, tokenizer: Any) -> int | None:
    """Return the most tokens that the model is given by its own libraries, or None if nothing says."""
    limits = (positions_of(config), tokenizer.model_max_length if tokenizer else None)
    return min((limit for limit in limits if limit and limit < 10**9), default=None)


def _arbitrary_ids(texts: list[str], vocabulary: int, limit: int) -> dict[str, list[list[int]]]:
    """Return an arbitrary id for each word, avoiding the special ids, for an encoder that has no tokenizer."""

    def word_id(word: str) -> int:
        return vocabulary - 1 - crc32(word.encode()) % (vocabulary // 2)

    ids = []
    for text in texts:
        words = text.split()[:limit]
        ids.append([word_id(word) for word in words])
    return {
        "input_ids": ids,
        "token_type_ids": [[0] * len(row) for row in ids],
        "attention_mask": [[1] * len(row) for row in ids],
    }
