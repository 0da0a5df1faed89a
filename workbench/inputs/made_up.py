"""Makes up text for distillation, by cutting, joining and changing the calibration text."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from workbench.inputs.batches import MASK, Batch

LONG_SHARE = 0.12
LONGEST = 512
"""This share of the batches has rows longer than the examples, up to the most that the model takes or this length."""
CUT_SHORT = 0.3
SIMILAR = 0.12
RANDOM = 0.05
"""The shares of tokens that give way to one of like meaning from the whole vocabulary, and to any from the text."""
CANDIDATES = 3000


def batches(rows: list[Any], special: tuple[int, ...], max_length: int, amount: int, vectors: Any) -> Iterator[Batch]:
    """Yield batches of about `amount` tokens without end, always the same ones. All rows of a batch have one length.

    `vectors` is a word table, which tells what words are alike.
    """
    rng = np.random.default_rng(0)
    longest = min(max_length, LONGEST)
    parts = [_parts(row["input_ids"], special) for row in rows]
    bodies = [body for _, body, _ in parts if len(body)] or [rows[0]["input_ids"]]
    words = np.concatenate(bodies)
    vocabulary = np.setdiff1d(np.arange(len(vectors)), special)
    while True:
        length = len(rows[rng.integers(len(rows))]["input_ids"])
        if rng.random() < LONG_SHARE and length < longest:
            length = round(length * (longest / length) ** rng.random())
        step = 2 ** max(1, length.bit_length() - 3)  # PyTorch prepares its kernels anew for each shape
        length = min(max(4, -(-length // step) * step), longest)
        chosen = rng.integers(len(rows), size=max(1, amount // length))
        made = [_row(rng, parts[index], bodies, length) for index in chosen]
        ids = np.array([row for row, _ in made], np.int64)
        # Some rows are changed much, and some hardly at all.
        chance = np.where(np.isin(ids, special), 1, rng.random(ids.shape) / rng.uniform(1e-6, 2, (len(ids), 1)))
        similar = chance < SIMILAR
        random = (chance >= SIMILAR) & (chance < SIMILAR + RANDOM)
        candidates = rng.choice(vocabulary, min(CANDIDATES, len(vocabulary) // 8 + 1))
        ids[similar] = _nearest(vectors, ids[similar], candidates)
        ids[random] = rng.choice(words, random.sum())
        second = np.arange(length) >= np.array([[start] for _, start in made])
        types = second * int(rows[0].get("token_type_ids", [0])[-1])
        batch = {"input_ids": ids, MASK: np.ones_like(ids), "token_type_ids": types.astype(np.int64)}
        yield {name: values for name, values in batch.items() if name in rows[0]}


def _parts(ids: np.ndarray, special: tuple[int, ...]) -> list[np.ndarray]:
    """Split a row into its opening, which includes the first text of a pair, its last text, and its closing token."""
    end = len(ids) - int(ids[-1] in special)
    separators: Any = np.flatnonzero(ids[:end] == ids[-1]) if end < len(ids) else []
    return np.split(ids, [separators[-1] + 1 if len(separators) else min(end, int(ids[0] in special)), end])


def _row(rng: Any, parts: list[np.ndarray], bodies: list[np.ndarray], length: int) -> tuple[np.ndarray, int]:
    """Return a row of this length that starts as the given one does, and the position at which its last text starts."""
    opening, body, closing = parts
    if len(opening) > (most := max(1, length * 2 // 3)):
        opening = np.concatenate([opening[: most - 1], opening[-1:]])
    pieces = [opening]
    missing = length - len(opening) - len(closing)
    while missing > 0:
        size = min(missing, len(body))
        size = rng.integers(1, size + 1) if size and rng.random() < CUT_SHORT else size
        start = rng.integers(len(body) - size + 1)
        pieces.append(body[start : start + size])
        body = bodies[rng.integers(len(bodies))]
        missing = missing - size
    return np.concatenate([*pieces, closing]), len(opening)


def _nearest(vectors: torch.Tensor, ids: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return, for each token, the candidate whose vector points most nearly the same way."""
    others = vectors[candidates]
    centre = others.mean(0)
    return candidates[((vectors[ids] - centre) @ torch.nn.functional.normalize(others - centre).T).argmax(1).numpy()]
