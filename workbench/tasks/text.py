"""What the tasks on text have in common: their inputs come from the model's tokenizer."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.core import Examples, Finding, Source
from workbench.tasks import sentence_files
from workbench.tasks.base import Original, Task
from workbench.tasks.config import POOLING, Config, encoder_step, has_tokenizer, read_config, reads_pictures
from workbench.tasks.inputs import Inputs
from workbench.tasks.tokens import TOKENIZED, Passages, Tokens

FILLER = (
    "The first hour is slow and a little dull, but the film finds its feet, and the last scene is a joy. "
    "We waited forty minutes for a cold meal. Nobody said sorry, yet the view from the table was very good."
)
UNTIDY = "  Zo\u00eb's CAF\u00c9 took 3.5 hours\u2026\nGood, though! "
ONE_PASS = ("ForSequenceClassification", "ForQuestionAnswering", "ForTokenClassification", "EncoderModel")


class TextTask(Task):
    inputs = Tokens
    reads_meaning = True
    """False where any ids will do, so that the model needs no tokenizer."""
    changes_text = False
    """True where rows are scored in another form than they are typed in, such as with words hidden."""
    longest = 4096
    """The most tokens of a text that are read."""

    def takes(self, config: Config) -> bool:
        """An encoder with a decoder is taken only where it answers in one pass, and does not write token by token."""
        one_pass = any(name.endswith(ONE_PASS) for name in config.get("architectures") or ())
        reads_text = "vocab_size" in config and "conv_dim" not in config and not reads_pictures(config)
        return reads_text and (one_pass or not config.get("is_encoder_decoder"))

    def as_read(self, examples: Examples, config: Config) -> list[Passages]:
        """Return one example for each row that the model reads, with the prompt that the checkpoint asks for."""
        return [Passages(examples, encoder_step(config).get("prompt") or "")]

    def checks(self) -> list[tuple[str, str | None]]:
        """Return a plain text, an untidy one, and one too long for any model. A task that takes pairs has one too."""
        pair = FILLER[:60] if self.needs_pair else None
        texts = [(self.example[0], pair), (UNTIDY, pair), (" ".join([FILLER] * 120), pair)]
        return [*texts, (UNTIDY, self.example[0])] if self.prompts[1] else texts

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

    def steps(self, config: Config) -> list[Config]:
        """Return the sentence-transformers steps that the export follows."""
        steps = config.get(POOLING, [])
        return steps if len(steps) == 1 else []  # any further step is a pooling

    def template(self, model: Source, original: Original, files: Path) -> tuple[Inputs, list[Finding]]:
        from workbench.tasks.tokenizing import save_tokenizer

        tokens, _ = self.encode(model, Examples(texts=[FILLER]))
        (files / "config.json").write_text(json.dumps(read_config(model.folder), indent=2))
        steps = self.steps(read_config(model.folder))
        if steps:
            sentence_files.write(model, original, steps, files)
        if not has_tokenizer(model.tokenizer_folder):
            message = "There is no tokenizer, so each word of the data stands for an arbitrary token."
            return tokens, [Finding.info("data", message)]
        save_tokenizer(model, tokens, files)
        return tokens, []
