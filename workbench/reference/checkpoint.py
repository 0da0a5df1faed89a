"""Runs a checkpoint with the class that transformers has for it."""

import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from workbench.reference import timm
from workbench.reference.sentences import SentenceModel

Arrays = dict[str, np.ndarray]


class Checkpoint:
    """`auto_class` loads it where its config names no class that ends in one of `heads`."""

    def __init__(self, folder: Path, tokenizer_folder: Path, auto_class: str, heads: tuple[str, ...]) -> None:
        self.folder = folder
        self.tokenizer_folder = tokenizer_folder
        self.auto_class = auto_class
        self.heads = heads
        self.config = json.loads((folder / "config.json").read_bytes())
        self.sentences = SentenceModel(folder)
        self.model: Any = None
        self._tokenizer: Any = None
        self._random: set[str] = set()

    def load_weights(self) -> None:
        if "pretrained_cfg" in self.config:
            self.model = timm.ResNet(self.folder)
            return
        named = [name for name in self.config.get("architectures") or () if name.endswith(self.heads)]
        own_class = getattr(transformers, named[0], None) if named else None
        model_class = own_class or getattr(transformers, self.auto_class)
        options = {"dtype": torch.float32, "weights_only": True, "output_loading_info": True}
        self.model, report = model_class.from_pretrained(self.folder, **options)
        self.model.config.use_cache = False  # it changes no answer, and not every config can have one
        self._random = set(report["missing_keys"])

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(self.tokenizer_folder, trust_remote_code=False)
        return self._tokenizer

    def read_text(self, text: str, pair: str | None, positions: int | None, tokenizer: Any = None) -> Arrays:
        """Return a text or a pair as a batch of one, by the checkpoint's own tokenizer unless another is given.

        `positions` is the most tokens that the model can take.
        """
        encoded = self.sentences.tokenize(tokenizer or self.tokenizer, text, pair, positions)
        return {name: np.array([values], np.int64) for name, values in encoded.items()}

    def read_picture(self, path: Path) -> Arrays:
        picture = Image.open(path).convert("L" if self.config.get("num_channels") == 1 else "RGB")
        if "pretrained_cfg" in self.config:
            return {"pixel_values": timm.pixels(picture, self.config["pretrained_cfg"])}
        processor = transformers.AutoImageProcessor.from_pretrained(self.tokenizer_folder, backend="pil")
        keep_grey = {"do_convert_rgb": False} if picture.mode == "L" else {}
        return dict(processor(picture, return_tensors="np", **keep_grey))

    def inputs_taken(self, inputs: Mapping[str, np.ndarray]) -> set[str]:
        """Return the names of those inputs that the model reads."""
        return inputs.keys() & inspect.signature(self.model.forward).parameters.keys()

    def answer(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        """Return every tensor that the model gives for a batch of one, and those that its users make of them."""
        given = {name: torch.tensor(inputs[name]) for name in self.inputs_taken(inputs)}
        with torch.no_grad():
            result = self.model(**given, return_dict=True)
        outputs = {name: value.numpy() for name, value in result.items() if torch.is_tensor(value)}
        if any(name.startswith("pooler.") for name in self._random):
            outputs.pop("pooler_output", None)
        if "start_logits" in outputs:
            outputs["span_logits"] = np.stack([outputs["start_logits"], outputs["end_logits"]], -1)
        if "image_embeds" in outputs and "text_embeds" in outputs:
            outputs["embeddings"] = np.stack([outputs["image_embeds"], outputs["text_embeds"]], 1)
        if "last_hidden_state" in outputs and "input_ids" in inputs:
            outputs["sentence_embedding"] = self.sentences.embed(outputs["last_hidden_state"][0])[None]
            outputs.setdefault("logits", outputs["sentence_embedding"])  # where the last dense step is a head
        elif "pooler_output" in outputs:
            outputs["pooler_output"] = outputs["pooler_output"].reshape(1, -1)  # a ResNet's has two more axes of 1
        elif "last_hidden_state" in outputs:
            outputs["pooler_output"] = outputs["last_hidden_state"][:, 0]
        return outputs
