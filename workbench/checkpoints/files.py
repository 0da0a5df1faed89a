"""The two views of a model that inputs and scorers are given: the loaded original, and the files beside an export."""

from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from workbench.checkpoints.config import Config, saved_config
from workbench.read_input import TextReader


class ModelFiles:
    """The config and the tokenizer that go with an export."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = saved_config(folder)

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(self.folder / "tokenizer.json"))

    @cached_property
    def _reader(self) -> TextReader:
        return TextReader(self.folder)

    def text(self, tokens: np.ndarray) -> str:
        return str(self._reader.tokenizer.decode(tokens.tolist(), skip_special_tokens=True))

    def word(self, token: float) -> str:
        if token < 0:
            return "(cut off)"
        word = self._tokenizer.decode([int(token)], skip_special_tokens=False)
        return word.strip() or repr(word)


class Original(Protocol):
    """The user's model, which is loaded when it is first asked."""

    def example(self) -> dict[str, np.ndarray]:
        """Return the inputs that came with the model, or that its graph declares."""

    def run(self, batch: dict[str, np.ndarray]) -> np.ndarray: ...

    def config(self) -> Config:
        """Return what the model says of its own sizes."""

    def generation_settings(self) -> Config:
        """Return the settings with which an encoder-decoder writes."""

    def weights(self, layer: str) -> dict[str, np.ndarray]:
        """Return the tensors of one part of a PyTorch model, by name."""
