"""Writes text with a model.onnx that has a key-value cache. It needs only NumPy and an ONNX Runtime session."""

from collections.abc import Iterator
from typing import Any

import numpy as np

PAST = "past_key_values"
PRESENT = "present"
Arrays = dict[str, np.ndarray]


def first_feed(session: Any, batch: Arrays) -> Arrays:
    """Return what the session takes for a batch. A graph with a cache also takes positions, and an empty cache."""
    given = dict(batch)
    rows = len(np.atleast_1d(next(iter(batch.values()))))
    presents = [x for x in session.get_outputs() if x.name.startswith(f"{PRESENT}.")]
    if presents:
        empty = {
            x.name.replace(PRESENT, PAST): np.zeros((rows, x.shape[1], 0, x.shape[3]), np.float32) for x in presents
        }
        given = empty | {"position_ids": (batch["attention_mask"].cumsum(1) - 1).clip(0)} | given
    return {x.name: given[x.name] for x in session.get_inputs()}


class Writer:
    """Gives a model its text piece by piece. The cache holds what each layer has computed of the earlier pieces."""

    def __init__(self, session: Any) -> None:
        self.session = session
        self.feed = Arrays()
        self.cache_names = [x.name.replace(PRESENT, PAST) for x in session.get_outputs()[1:]]

    def read(self, ids: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        """Return the logits after each of these new tokens. Rows of unequal length are padded on the left."""
        mask = np.ones_like(ids) if mask is None else mask
        if self.feed:
            mask = np.concatenate([self.feed["attention_mask"], mask], 1)
            positions = (mask.cumsum(1) - 1).clip(0)[:, -ids.shape[1] :]
            self.feed |= {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        else:
            self.feed = first_feed(self.session, {"input_ids": ids, "attention_mask": mask})
        logits, *cache = self.session.run(None, self.feed)
        self.feed |= dict(zip(self.cache_names, cache, strict=True))
        return logits


def greedy(writer: Any, prompt: list[int]) -> Iterator[int]:
    """Yield the likeliest next token, again and again."""
    new = prompt
    while True:
        new = [int(writer.read(np.array([new], np.int64))[0, -1].argmax())]
        yield new[0]


def end_ids(*configs: dict[str, Any]) -> set[int]:
    """Return the tokens that end a text, by the first of these configs that names any."""
    named: Any = next((x["eos_token_id"] for x in configs if x.get("eos_token_id") is not None), [])
    return set(np.atleast_1d(named).tolist())
