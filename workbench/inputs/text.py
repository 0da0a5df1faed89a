"""A text or a pair of texts, read with the model's own tokenizer."""

from pathlib import Path
from typing import Any

from workbench.checkpoints import Config, Original
from workbench.checkpoints.config import encoder_step, has_tokenizer, reads_pictures
from workbench.core import Examples, Finding, Source
from workbench.inputs.reader import Encoding, Reader, Signature, write_config
from workbench.inputs.tokens import TOKENIZED, Passages, Tokens

FILLER = (
    "The first hour is slow and a little dull, but the film finds its feet, and the last scene is a joy. "
    "We waited forty minutes for a cold meal. Nobody said sorry, yet the view from the table was very good."
)
UNTIDY = "  Zo\u00eb's CAF\u00c9 took 3.5 hours\u2026\nGood, though! "
ONE_PASS = ("ForSequenceClassification", "ForQuestionAnswering", "ForTokenClassification", "EncoderModel")


class Text(Reader):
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

    def misfits(self, model: Source, signature: Signature) -> list[str]:
        causes = [] if has_tokenizer(model.tokenizer_folder) else ["no tokenizer lies beside it"]
        for name, (kind, is_open) in signature.items():
            if name not in TOKENIZED:
                causes.append(f"the graph takes {name}, which a tokenizer does not give")
            elif kind != "int64":
                causes.append(f"the graph takes {name} as {kind}, where a tokenizer gives int64")
            elif not is_open:
                causes.append(f"the graph takes {name} at one fixed size")
        return causes

    def as_read(self, examples: Examples, config: Config) -> list[Passages]:
        """Return one example for each row that the model reads, with the prompt that the checkpoint asks for."""
        return [Passages(examples, encoder_step(config).get("prompt") or "")]

    def tokenize(self, tokenizer: Any, examples: Examples, limit: int) -> Any:
        """Return the tokenizer's rows. Under KEY a reader may add, for each token, whatever its scorer needs."""
        return tokenizer(examples.texts, examples.pairs, truncation=True, max_length=limit, return_attention_mask=True)

    def encode(self, model: Source, auto_class: str, examples: Examples) -> Encoding:
        from workbench.inputs.tokenizing import tokenize

        tokens, cut = tokenize(model, auto_class, self, examples)
        if not cut:
            return tokens, []
        return tokens, [Finding.info("data", f"{cut:,} texts were cut to {tokens.max_length} tokens.")]

    def template(self, model: Source, auto_class: str, original: Original, files: Path) -> Encoding:
        from workbench.inputs.tokenizing import save_tokenizer

        tokens, _ = self.encode(model, auto_class, Examples(texts=[FILLER]))
        write_config(model, files)
        if not has_tokenizer(model.tokenizer_folder):
            message = "There is no tokenizer, so each word of the data stands for an arbitrary token."
            return tokens, [Finding.info("data", message)]
        save_tokenizer(model, tokens, files)
        return tokens, []

    def checks(self) -> list[tuple[str, str | None]]:
        """Return a plain text, an untidy one, and one too long for any model. A reader of pairs has one pair too."""
        pair = FILLER[:60] if self.needs_pair else None
        texts = [(self.example[0], pair), (UNTIDY, pair), (" ".join([FILLER] * 120), pair)]
        return [*texts, (UNTIDY, self.example[0])] if self.prompts[1] else texts


class AnyTokens(Text):
    """Text for a model whose output has no meaning to mark, so that it may come without a tokenizer."""

    reads_meaning = False
