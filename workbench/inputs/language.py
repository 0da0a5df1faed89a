"""Text for a language model to predict. A token's key is the id that should be predicted there, or -1."""

import re
from typing import Any
from zlib import crc32

import numpy as np

from workbench.core import Examples
from workbench.inputs.text import Text
from workbench.inputs.tokens import KEY

MASKED = 0.15


class TextToPredict(Text):
    """The model gives a whole vocabulary for each token, so fewer and shorter texts are read."""

    longest = 1024
    most_rows = 1000


class MaskedText(TextToPredict):
    prompts = ("Text with a [MASK]", "")
    example = ("The soup needs a little more [MASK].", "")
    changes_text = True

    def tokenize(self, tokenizer: Any, examples: Examples, limit: int) -> Any:
        """Tokenize the texts. One with no mask gets some, at random places that are seeded by the text."""
        texts = [re.sub(r"(?i)\[mask\]|<mask>", lambda _: tokenizer.mask_token, text) for text in examples.texts]
        encoded = super().tokenize(tokenizer, Examples(texts=texts), limit)
        special = set(tokenizer.all_special_ids)
        encoded[KEY] = []
        for text, ids in zip(texts, encoded["input_ids"], strict=True):
            masks = [place for place, token in enumerate(ids) if token == tokenizer.mask_token_id]
            key = np.full(len(ids), -1)
            if masks:
                key[masks] = -2  # asked, with no right answer known
            else:
                words = [place for place, token in enumerate(ids) if token not in special]
                count = max(1, round(MASKED * len(words)))
                rng = np.random.default_rng(crc32(text.encode()))
                for place in rng.permutation(words)[:count]:
                    key[place] = ids[place]
                    ids[place] = tokenizer.mask_token_id
            encoded[KEY].append(key)
        return encoded


class TextToContinue(TextToPredict):
    prompts = ("Text to continue", "")
    example = ("She put the kettle on and made a cup of", "")

    def tokenize(self, tokenizer: Any, examples: Examples, limit: int) -> Any:
        encoded = super().tokenize(tokenizer, Examples(texts=examples.texts), limit)
        encoded.pop("token_type_ids", None)  # GPT-2 would add a word's vector for them, and is never given any
        encoded[KEY] = [[*ids[1:], -1] for ids in encoded["input_ids"]]
        return encoded
