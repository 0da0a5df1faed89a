"""The steps that sentence-transformers documents for its folders, carried out on one text with no padding."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

FLAGGED_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def _settings(folder: Path, pattern: str, otherwise: Any) -> Any:
    files = sorted(folder.glob(pattern))
    return json.loads(files[0].read_bytes()) if files else otherwise


class SentenceModel:
    """A folder that has none of these files is tokenized plainly, and its embedding is the mean of its tokens."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.modules = _settings(folder, "modules.json", [])
        self.encoder = _settings(folder, "sentence_*_config.json", {}) if self.modules else {}
        self.overall = _settings(folder, "config_sentence_transformers.json", {}) if self.modules else {}

    def tokenize(self, tokenizer: Any, text: str, pair: str | None, positions: int | None) -> dict[str, list[int]]:
        prompt = (self.overall.get("prompts") or {}).get(self.overall.get("default_prompt_name")) or ""
        stated = self.encoder.get("max_seq_length") or tokenizer.model_max_length
        options = {"truncation": True, "max_length": stated} | self.encoder.get("processing_kwargs", {}).get("text", {})
        options["max_length"] = min(options["max_length"], positions or 2**20)
        options.pop("padding", None)
        if self.encoder.get("do_lower_case"):
            prompt = prompt.lower()
            text = text.lower()
            pair = pair and pair.lower()
        if "message" in self.encoder.get("modality_config", {}):
            ids = self._as_chat(tokenizer, prompt, text, pair, options["max_length"])
            return {"input_ids": ids, "attention_mask": [1] * len(ids)}
        return dict(tokenizer(prompt + text, pair, **options))

    def _as_chat(self, tokenizer: Any, prompt: str, text: str, pair: str | None, limit: int) -> list[int]:
        """Apply the chat template and cut the result. The tokens that end every such chat are then put back."""
        structured = self.encoder["modality_config"]["message"].get("format") == "structured"
        template_options = self.encoder.get("processing_kwargs", {}).get("chat_template", {})

        def ids_of(first: str, second: str) -> list[int]:
            contents = {"system": prompt} if prompt else {}
            contents |= {"user": first} if pair is None else {"query": first, "document": second}
            chat = [
                {"role": role, "content": [{"type": "text", "text": words}] if structured else words}
                for role, words in contents.items()
            ]
            return list(tokenizer.apply_chat_template(chat, return_dict=True, **template_options)["input_ids"])

        ids = ids_of(text, pair or "")[:limit]
        if len(ids) == limit:
            short = ids_of("0", "0")
            longer = ids_of("1 2 3 4", "1 2 3 4")
            for back in range(1, min(len(short), limit) + 1):
                if short[-back] != longer[-back]:
                    break
                ids[-back] = short[-back]
        return ids

    def embed(self, states: np.ndarray) -> np.ndarray:
        """Return the embedding of a text from its hidden states, of shape (tokens, width)."""
        tokens = torch.tensor(states)
        vector = tokens.mean(0)
        for module in self.modules:
            kind = module["type"].rpartition(".")[2]
            place = self.folder / module["path"]
            if kind == "Pooling":
                vector = _pool(tokens, _settings(place, "config.json", {}))
            elif kind == "Dense":
                vector = _dense(vector, place)
            elif kind == "Normalize":
                vector = torch.nn.functional.normalize(vector, dim=0)
        return vector[: self.overall.get("truncate_dim")].numpy()


def _pool(tokens: torch.Tensor, settings: dict[str, Any]) -> torch.Tensor:
    places = torch.arange(1, len(tokens) + 1)[:, None]
    pooled = {
        "cls": tokens[0],
        "max": tokens.amax(0),
        "mean": tokens.mean(0),
        "mean_sqrt_len_tokens": tokens.sum(0) / len(tokens) ** 0.5,
        "weightedmean": (tokens * places).sum(0) / places.sum(),
        "lasttoken": tokens[-1],
    }
    modes = settings.get("pooling_mode") or [mode for flag, mode in FLAGGED_MODES.items() if settings.get(flag)]
    return pooled[modes] if isinstance(modes, str) else torch.cat([pooled[mode] for mode in modes])


def _dense(vector: torch.Tensor, place: Path) -> torch.Tensor:
    settings = _settings(place, "config.json", {})
    if (place / "model.safetensors").exists():
        stored = safetensors.torch.load_file(place / "model.safetensors")
    else:
        stored = torch.load(place / "pytorch_model.bin", "cpu", weights_only=True)
    weights = {name: tensor.float() for name, tensor in stored.items()}
    activation = (settings.get("activation_function", "Tanh") or "Identity").rpartition(".")[2]
    result = getattr(torch.nn, activation)()(weights["linear.weight"] @ vector + weights.get("linear.bias", 0))
    if not settings.get("use_residual"):
        return result
    return result + (weights["residual.weight"] @ vector if "residual.weight" in weights else vector)
