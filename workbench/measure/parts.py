"""Which part of a transformer a layer belongs to, going by its module path."""

import re

PATTERNS = {
    "other": r"(?i)norm|\bln_",
    "attention": r"(?i)attention|attn",
    "embeddings": r"(?i)embeddings|embed_|\bw[tp]e\b",
    "feed-forward": r"ffn|mlp|intermediate|feed_forward|\bfc\d|\d\.output\.dense",
}
PARTS = ("embeddings", "attention", "feed-forward", "other")


def part_of(layer: str) -> str:
    return next((part for part, pattern in PATTERNS.items() if re.search(pattern, layer)), "other")
