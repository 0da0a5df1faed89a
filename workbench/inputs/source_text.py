"""A text that an encoder-decoder answers with another text, such as its translation or its summary."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from workbench.checkpoints import Config, Original, read_config
from workbench.checkpoints.config import reads_pictures
from workbench.core import Examples, Finding, Source
from workbench.inputs.batches import DECODER_IDS, Axes, Batch
from workbench.inputs.reader import Encoding, Signature
from workbench.inputs.text import Text
from workbench.inputs.tokens import Row, Tokens

ANSWER_AXES = {0: "batch", 1: "answer_length"}
LONGEST_STAND_IN = 40


@dataclass(frozen=True, kw_only=True)
class SourceTokens(Tokens):
    start_id: int = 0
    """The token that the decoder begins with."""

    @property
    def axes(self) -> Axes:
        return super().axes | {DECODER_IDS: ANSWER_AXES}

    def pad(self, rows: Sequence[Row]) -> Batch:
        return self.completed(super().pad(rows))

    def completed(self, batch: Batch) -> Batch:
        """Let the start of each text stand in for its answer. Their lengths differ, so that a mix-up would show."""
        ids = batch["input_ids"]
        stand_in = ids[:, : min(LONGEST_STAND_IN, self.max_length - 1)]
        return batch | {DECODER_IDS: np.pad(stand_in, ((0, 0), (1, 0)), constant_values=self.start_id)}


class SourceText(Text):
    inputs = SourceTokens
    example = ("The museum is closed on Mondays, but the garden stays open all week.", "")
    text_column = "source|src|article|document|dialogue|input"
    text_comes_first = True
    takes_prefix = True
    most_rows = 1000
    trial_rows = 300

    def takes(self, config: Config) -> bool:
        reads_text = "vocab_size" in config and "num_mel_bins" not in config and not reads_pictures(config)
        return reads_text and bool(config.get("is_encoder_decoder")) and not super().takes(config)

    def misfits(self, model: Source, signature: Signature) -> list[str]:
        return ["an encoder-decoder is exported here from its PyTorch model"]

    def encode(self, model: Source, auto_class: str, examples: Examples) -> Encoding:
        prefixed = examples.model_copy(update={"texts": [model.prefix + text for text in examples.texts]})
        tokens, notes = super().encode(model, auto_class, prefixed)
        start_id = read_config(model.folder).get("decoder_start_token_id") or 0
        return SourceTokens(**vars(tokens), start_id=start_id), notes

    def template(self, model: Source, auto_class: str, original: Original, files: Path) -> Encoding:
        tokens, notes = super().template(model, auto_class, original, files)
        uses = (read_config(model.folder).get("task_specific_params") or {}).values()
        prefixes = [repr(use["prefix"]) for use in uses if isinstance(use, dict) and use.get("prefix", "").strip()]
        if prefixes and not model.prefix:
            message = f"This model was trained with an instruction before each text: {', '.join(prefixes)}."
            fix = "Unless your texts begin with one, give it as the prefix."
            notes = [*notes, Finding.info("no-prefix", message, fix)]
        return tokens, notes
