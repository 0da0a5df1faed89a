"""A text whose words each get an answer. A token's key is the place in the text at which it ends."""

from typing import Any

from workbench.core import Examples
from workbench.inputs.labels import items
from workbench.inputs.text import Text
from workbench.inputs.tokens import KEY


class Words(Text):
    example = ("Marie Curie moved from Warsaw to study at the Sorbonne.", "")
    text_column = "tokens|words"
    by_word = True

    def read_text(self, cell: str) -> str:
        """Join a list of words by spaces, so that each stays one word."""
        listed = items(cell)
        if listed is None:
            return cell
        words = ["".join(word.split()) or "_" for word in listed]
        return " ".join(words)

    def tokenize(self, tokenizer: Any, examples: Examples, limit: int) -> Any:
        encoded = super().tokenize(tokenizer, examples, limit)
        encoded[KEY] = [[end for _, end in row.offsets] for row in encoded.encodings]
        return encoded
