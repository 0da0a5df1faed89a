"""Divides examples into parts that have no row in common."""

import random
from collections import defaultdict
from collections.abc import Hashable, Sequence

from workbench.core import Examples


def stratified(examples: Examples, counts: Sequence[int]) -> list[Examples]:
    """Return parts of these sizes and then the rest, each with the labels in like proportion. The seed is fixed."""
    classes = examples.labels if examples.labels and isinstance(examples.labels[0], int) else None
    by_class = defaultdict(list)
    for index in range(len(examples.texts)):
        by_class[classes[index] if classes else 0].append(index)
    # Each class is spread evenly from 0 to 1, so any stretch of that line holds the classes in proportion.
    rng = random.Random(0)
    place: dict[int, float] = {}
    for indices in by_class.values():
        rng.shuffle(indices)
        place |= {index: (rank + 0.5) / len(indices) for rank, index in enumerate(indices)}
    order = sorted(place, key=place.__getitem__)
    parts = []
    for count in counts:
        parts.append(examples.take(order[:count]))
        order = order[count:]
    return [*parts, examples.take(order)]


def distinct(examples: Examples, avoid: Examples | None = None) -> Examples:
    """Return each row once, leaving out those in `avoid`, so that no row is in two sets."""
    examples = without(examples, avoid) if avoid else examples
    first: dict[Hashable, int] = {}
    for index, cells in enumerate(_contents(examples)):
        first.setdefault(cells, index)
    return examples.take(list(first.values()))


def without(examples: Examples, others: Examples) -> Examples:
    """Return the rows that are not among the others. Where only one side has pairs, either text of a pair counts."""
    ours = _contents(examples)
    theirs = set(_contents(others))
    if examples.pairs and others.pairs:
        return examples.take([index for index, cells in enumerate(ours) if cells not in theirs])
    taken = {cell for cells in theirs for cell in cells}
    return examples.take([index for index, cells in enumerate(ours) if taken.isdisjoint(cells)])


def _contents(examples: Examples) -> list[tuple[Hashable, ...]]:
    """Return what makes each row the row that it is: a file's checksum, or its texts in any case and spacing."""
    if examples.checksums:
        return [(checksum,) for checksum in examples.checksums]
    columns = [examples.texts, examples.pairs] if examples.pairs else [examples.texts]
    return [tuple(" ".join(text.casefold().split()) for text in row) for row in zip(*columns, strict=True)]
