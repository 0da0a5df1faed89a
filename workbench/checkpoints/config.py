"""Reads a checkpoint's config, with the pooling that a sentence-transformers folder adds to it."""

import json
from pathlib import Path
from typing import Any

from workbench.checkpoints import timm
from workbench.core import WorkbenchError
from workbench.core.files import flat_name

Config = dict[str, Any]
POOLING = "pooling_steps"
ADDED_HERE = ("kind", "type", "path", "prompt", "truncate_dim", "stated")
"""What `read_config` puts into a step, beside the step's own settings."""
ADAPTER = "adapter_config.json"


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read_config(folder: Path) -> Config:
    try:
        if (folder / ADAPTER).exists():
            base = _read(folder / ADAPTER).get("base_model_name_or_path") or "its base model"
            message = f"This is a LoRA or other PEFT adapter, which holds only changes to {base}. "
            raise WorkbenchError(message + "Give it as the model of a run, which merges the two and checks the result.")
        config = dict(_read(folder / "config.json"))
        if {"architecture", "pretrained_cfg"} <= config.keys():
            return timm.as_transformers(config)
        if (folder / "modules.json").exists():
            config[POOLING] = [_read_pooling_step(folder, module) for module in _read(folder / "modules.json")]
            file = folder / "config_sentence_transformers.json"
            if file.exists():
                stated = _read(file)
                prompt = (stated.get("prompts") or {}).get(stated.get("default_prompt_name"))
                encoder_step(config).update(prompt=prompt, truncate_dim=stated.get("truncate_dim"), stated=stated)
        return config
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        checkpoints = sorted(path.name for path in folder.glob("checkpoint-*"))
        fix = "Give a folder written by save_pretrained()."
        if checkpoints:
            fix = f"Give one of the folders in it, such as {checkpoints[-1]}."
        raise WorkbenchError(f"{folder} has no readable config.json ({error}). {fix}") from None


def _read_pooling_step(folder: Path, module: dict[str, Any]) -> dict[str, Any]:
    kind = module["type"].rpartition(".")[2]
    place = folder / module["path"]
    file = place / "config.json"
    if kind == "Transformer":  # early releases named the file for the family, as in sentence_roberta_config.json
        file = min(place.glob("sentence_*_config.json"), default=place / "sentence_bert_config.json")
    flat = folder / flat_name(module["path"], file.name)
    file = flat if flat.exists() else file  # as a run keeps it
    settings = _read(file) if file.exists() or kind in ("Pooling", "Dense") else {}
    return settings | {"kind": kind, "type": module["type"], "path": module["path"]}


def encoder_step(config: Config) -> dict[str, Any]:
    """Return how sentence-transformers feeds the model: its maximum length, its lower-casing and its default prompt."""
    return next((step for step in config.get(POOLING, ()) if step["kind"] == "Transformer"), {})


def reads_pictures(config: Config) -> bool:
    """Return whether a model reads pictures and no text. A vocabulary alone does not tell: BEiT has one of patches."""
    reads_text = "vocab_size" in config and "max_position_embeddings" in config
    return ("num_channels" in config or "image_size" in config) and not reads_text


def has_setfit_head(config: Config) -> bool:
    """Return whether the last of the sentence-transformers steps is a classifier that `models.setfit` put there."""
    return bool(config.get("setfit_head"))


def gives_scores(config: Config) -> bool:
    """Return whether the sentence-transformers steps end in a reranker's score, and not in an embedding."""
    return any(step.get("module_output_name") == "scores" for step in config.get(POOLING, ()))


def saved_config(folder: Path) -> Config:
    """Return the folder's config, which is empty for a module or a graph that came without one."""
    return read_config(folder) if (folder / "config.json").exists() else {}


def label_names(config: Config) -> list[str]:
    names = config.get("id2label") or {i: f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
    return [str(names[key]) for key in sorted(names, key=int)]


def has_tokenizer(folder: Path) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in ("tokenizer*", "*vocab*", "*.model"))


def padding_id(config: Any) -> int:
    """Return the id to pad with: the padding token, or else the end-of-text token, or else 0."""
    ids = (getattr(config, name, None) for name in ("pad_token_id", "eos_token_id"))
    return next((value for value in ids if isinstance(value, int)), 0)


def sparse_from(config: Any) -> int | None:
    """Return the shortest length at which block-sparse attention is in use. Below it, BigBird attends in full."""
    if getattr(config, "attention_type", None) != "block_sparse":
        return None
    return (5 + 2 * config.num_random_blocks) * config.block_size + 1
