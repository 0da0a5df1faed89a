"""An encoder-decoder's answers as transformers' own generate() writes them."""

import copy
from typing import Any, NamedTuple

import numpy as np

from workbench.generation.answering import NO_TOKEN, Settings, whisper_opening
from workbench.inputs import DECODER_IDS, Batch
from workbench.tasks.writing import NOT_APPLIED

LONGEST_ANSWER = 256
"""The limit for a checkpoint that states none. transformers' own, of 20 tokens, would cut most sentences."""


class Generated(NamedTuple):
    tokens: np.ndarray  # (rows, steps), with NO_TOKEN from each answer's end on
    margins: np.ndarray | None  # (rows, steps), by how much the likeliest token led


def settings_of(model: Any) -> Settings:
    """Return the checkpoint's generation settings, with a length limit that its positions allow."""
    settings = {name: value for name, value in model.generation_config.to_diff_dict().items() if value is not None}
    for name in ("transformers_version", "_from_model_config", "use_cache"):
        settings.pop(name, None)
    settings.setdefault("decoder_start_token_id", settings.get("bos_token_id"))
    stated = 1 + settings.pop("max_new_tokens") if "max_new_tokens" in settings else settings.get("max_length")
    positions = (getattr(model.config, name, None) for name in ("max_target_positions", "max_position_embeddings"))
    settings["max_length"] = min(filter(None, (stated or LONGEST_ANSWER, *positions)))
    if settings.get("language") and settings["language"] not in settings["lang_to_id"]:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        name = settings["language"].lower()
        settings["language"] = f"<|{TO_LANGUAGE_CODE.get(name, name)}|>"
    return settings


def generate(model: Any, batch: Batch, with_margins: bool = False, **changes: Any) -> Generated:
    """Write each row's answer from the likeliest tokens. `changes` override the settings."""
    import torch

    config = copy.deepcopy(model.generation_config)
    settings = settings_of(model)
    limit = {"max_length": None, "max_new_tokens": settings["max_length"] - 1 - len(whisper_opening(settings))}
    wanted = {"use_cache": True, "return_dict_in_generate": True, "output_scores": True}
    for name, value in (NOT_APPLIED | limit | wanted | changes).items():
        setattr(config, name, value)
    inputs = {name: torch.tensor(values) for name, values in batch.items() if name != DECODER_IDS}
    one_window = {"force_unique_generate_call": True} if model.config.model_type == "whisper" else {}
    with torch.inference_mode():
        result = model.generate(**inputs, generation_config=config, **one_window)

    tokens = result.sequences[:, -len(result.scores) :].numpy()
    has_ended = np.isin(tokens, config.eos_token_id).cumsum(axis=1) > 0
    margins = None
    if with_margins:
        best, second = torch.stack(result.scores, dim=1).topk(2).values.unbind(-1)
        margins = ((best - second) / best.abs().clamp(min=1)).numpy()
    return Generated(np.where(has_ended, NO_TOKEN, tokens), margins)


def exactly(batch: Batch) -> Settings:
    """Return the settings that make an answer as long as the batch's stand-in, so that two models do equal work."""
    return dict.fromkeys(("min_new_tokens", "max_new_tokens"), batch[DECODER_IDS].shape[1])
