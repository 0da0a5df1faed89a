"""A question and its context. A context that is too long for the model is read in windows."""

from typing import Any

import numpy as np

from workbench.core import Examples
from workbench.inputs.text import Text
from workbench.inputs.tokens import KEY
from workbench.read_input import window_positions

OUTSIDE = (-1, -1)
"""The span of a token that is no part of the context."""
CONTINUED = (-1, -2)
"""The span of a window's first token, if another window of the same context follows."""


class QuestionAndContext(Text):
    prompts = ("Question", "Context")
    example = ("When does the ferry leave?", "The ferry leaves the north pier at half past six, weather permitting.")
    needs_pair = True
    long_pair = True

    def tokenize(self, tokenizer: Any, examples: Examples, limit: int) -> Any:
        """Return a row for each window of each context. A token's key is its span of characters in the context."""
        if not examples.pairs:  # calibration text
            return super().tokenize(tokenizer, examples, limit)
        whole = tokenizer(examples.texts, examples.pairs, return_attention_mask=True, verbose=False)
        rows: dict[str, list[Any]] = {name: [] for name in (*whole, KEY)}
        for index, encoding in enumerate(whole.encodings):
            inside = [place for place, part in enumerate(encoding.sequence_ids) if part == 1]
            context = range(inside[0], inside[-1] + 1) if inside else range(len(encoding), len(encoding))
            offsets = encoding.offsets
            windows = window_positions(len(encoding), context, limit)
            for kept in windows:
                for name in whole:
                    rows[name].append(np.take(whole[name][index], kept))
                spans = [offsets[place] if place in context else OUTSIDE for place in kept]
                if kept is not windows[-1]:
                    spans[0] = CONTINUED
                rows[KEY].append(spans)
        return rows

    def checks(self) -> list[tuple[str, str | None]]:
        """Leave out the longest text. It is read in windows, which the tokenizer alone does not make."""
        return [(text, pair) for text, pair in super().checks() if len(text) < 1000]
