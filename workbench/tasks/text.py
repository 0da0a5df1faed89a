"""What the tasks on text have in common: their inputs come from the model's tokenizer."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.core import Examples, Finding, Source
from workbench.tasks.base import Original, Task
from workbench.tasks.config import Config, has_tokenizer, read_config
from workbench.tasks.inputs import Inputs
from workbench.tasks.tokens import TOKENIZED, Tokens

FILLER = (
    "The first hour is slow and a little dull, but the film finds its feet, and the last scene is a joy. "
    "We waited forty minutes for a cold meal. Nobody said sorry, yet the view from the table was very good."
)


class TextTask(Task):
    inputs = Tokens
    reads_meaning = True
    """False where any ids will do, so that the model needs no tokenizer."""
    pairs_apart = False
    """Whether the two texts of a pair are given to the model one by one."""
    longest = 4096
    """The most tokens of a text that are read."""

    def takes(self, config: Config) -> bool:
        return "vocab_size" in config and not config.get("is_encoder_decoder") and "conv_dim" not in config

    def fits_graph(self, model: Source, inputs: Mapping[str, tuple[str, bool]], output: str) -> bool:
        tokenized = all(name in TOKENIZED and about == ("int64", True) for name, about in inputs.items())
        return tokenized and output == self.output and has_tokenizer(model.tokenizer_folder)

    def tokenize(self, tokenizer: Any, examples: Examples, limit: int) -> Any:
        """Return the tokenizer's rows. Under KEY a task may add, for each token, whatever `trim` needs."""
        return tokenizer(examples.texts, examples.pairs, truncation=True, max_length=limit, return_attention_mask=True)

    def encode(self, model: Source, examples: Examples) -> tuple[Inputs, list[Finding]]:
        from workbench.tasks.tokenizing import tokenize

        tokens, cut = tokenize(model, self, examples)
        return tokens, [Finding.info("data", f"{cut:,} texts were cut to {tokens.max_length} tokens.")] * bool(cut)

    def template(self, model: Source, original: Original, files: Path) -> tuple[Inputs, list[Finding]]:
        from workbench.tasks.tokenizing import load_tokenizer

        tokens, _ = self.encode(model, Examples(texts=[FILLER]))
        (files / "config.json").write_text(json.dumps(read_config(model.folder), indent=2))
        if not has_tokenizer(model.tokenizer_folder):
            message = "There is no tokenizer, so each word of the data stands for an arbitrary token."
            return tokens, [Finding.info("data", message)]
        tokenizer = load_tokenizer(model)
        tokenizer.model_max_length = tokens.accepted_length or tokenizer.model_max_length
        tokenizer.padding_side = "left" if getattr(tokens, "pads_left", False) else tokenizer.padding_side
        tokenizer.save_pretrained(files)
        return tokens, []
