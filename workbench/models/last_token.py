"""Batches for a decoder that classifies by its last token, and whose config names no padding token.

transformers gives such a model one row at a time. Naming a padding token would change the answer for a text that ends
in it, so the export finds each row's last token by the attention mask.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from workbench.tasks import MASK


def takes_single_rows(model: Any) -> bool:
    classifies = type(model).__name__.endswith("ForSequenceClassification") and _head(model) is not None
    lacks_padding = getattr(getattr(model, "config", None), "pad_token_id", 0) is None
    return classifies and lacks_padding and "pad_token_id" in inspect.unwrap(type(model).forward).__code__.co_names


def classify(model: Any, inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
    states = model.base_model(**inputs)[0]
    if MASK not in inputs:
        return {"logits": _head(model)(states[:, -1])}
    last = (torch.arange(states.shape[1], dtype=torch.int32) * inputs[MASK].to(torch.int32)).argmax(-1)
    return {"logits": _head(model)(states)[torch.arange(states.shape[0]), last]}


def single_rows(batch: dict[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    """Yield each row as a batch of one, without the padding at its end."""
    for row in range(len(next(iter(batch.values())))):
        end = int(batch[MASK][row].cumsum(0).argmax()) + 1 if MASK in batch else None
        yield {name: values[row : row + 1, :end] for name, values in batch.items()}


def _head(model: Any) -> Any:
    return getattr(model, "score", getattr(model, "classifier", None))
