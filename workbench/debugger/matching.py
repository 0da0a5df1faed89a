"""Says which product of the subject stands for which of the original: by module path, weights, and then position."""

from difflib import SequenceMatcher

import numpy as np

from workbench.debugger.products import Product
from workbench.graph.edit import layer_of

ALIKE = 0.5
"""Rounded, smoothed or pruned weights correlate with their source by more than this. Other layers' do by far less."""


def likeness(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean correlation of two matrices' columns. A column's scale and zero point do not change it."""
    if first.shape != second.shape:
        return 0.0
    correlations = (_standardised(first) * _standardised(second)).sum(axis=0)
    return float(correlations.mean())


def _standardised(matrix: np.ndarray) -> np.ndarray:
    centred = np.nan_to_num(matrix - matrix.mean(axis=0))
    return centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-30)


def is_transposed(ours: Product, theirs: Product) -> bool:
    return likeness(ours.corner, theirs.corner.T) > max(ALIKE, likeness(ours.corner, theirs.corner))


def match(subject: list[Product], original: list[Product]) -> dict[Product, Product]:
    """Return the original's counterpart of each of the subject's products that has one."""
    our_labels = {product: _label(product, original) for product in subject}
    their_labels = {product: _label(product, original) for product in original}
    # Products at one depth, such as the queries, keys and values, may come in any order.
    ours = sorted(subject, key=lambda product: (product.depth, our_labels[product]))
    theirs = sorted(original, key=lambda product: (product.depth, their_labels[product]))
    sequences = [our_labels[product] for product in ours], [their_labels[product] for product in theirs]

    matches: dict[Product, Product] = {}
    for our_start, their_start, size in SequenceMatcher(None, *sequences, autojunk=False).get_matching_blocks():
        matches |= zip(ours[our_start : our_start + size], theirs[their_start : their_start + size], strict=True)
    for product in subject:
        counterpart = matches.get(product) or _in_its_place(product, original, matches)
        if counterpart:
            matches[product] = counterpart
    return matches


def _label(product: Product, original: list[Product]) -> int:
    """Return the index of the first of the original's products with this module path or these weights, or -1."""
    path = layer_of(product.node)
    namesakes = [index for index, other in enumerate(original) if _is_same_path(path, layer_of(other.node))]
    if len({original[index].corner.tobytes() for index in namesakes}) == 1:  # a layer may be called many times
        return namesakes[0]
    scores = [_score(product, other) for other in original]
    return int(np.argmax(scores)) if max(scores, default=0) > ALIKE else -1


def _is_same_path(first: str, second: str) -> bool:
    """An exporter may wrap the model, which puts another name ahead of every path."""
    return bool(first and second) and (f".{first}".endswith(f".{second}") or f".{second}".endswith(f".{first}"))


def _score(ours: Product, theirs: Product) -> float:
    if ours.shape != theirs.shape:
        return 0.0
    return max(likeness(ours.corner, theirs.corner), likeness(ours.corner, theirs.corner.T))


def _in_its_place(product: Product, original: list[Product], matches: dict[Product, Product]) -> Product | None:
    """Return an unmatched product of the original that lies where this one does, for weights that nothing resembles."""
    nearest = max((other for other in matches if other.depth <= product.depth), key=lambda x: x.depth, default=None)
    offset = matches[nearest].depth - nearest.depth if nearest else 0
    taken = set(matches.values())
    free = [other for other in original if other not in taken and other.depth == product.depth + offset]

    def equal_sizes(other: Product) -> int:
        return sum(ours == theirs for ours, theirs in zip(product.shape, other.shape, strict=True))

    return max(filter(equal_sizes, free), key=equal_sizes, default=None)
