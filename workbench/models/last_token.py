"""Batches for a decoder that classifies by its last token, and whose config names no padding token.

transformers gives such a model one row at a time. Naming a padding token would change the answer for a text that ends
in it, so the export finds each row's last token by the attention mask.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from workbench.inputs import MASK


def reads_end_token(model: Any) -> bool:
    """Return whether it classifies by its last end-of-text token, as BART and T5 do. transformers refuses a batch
    whose rows have unequal numbers of those, and a trace of its code would mix such rows up."""
    return type(model).__name__.endswith("ForSequenceClassification") and hasattr(model, "classification_head")


class _States(Exception):
    """Carries the decoder's hidden states out of a forward pass."""


def _classify_at_end(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    def stop(_: Any, __: Any, result: Any) -> None:
        raise _States(result[0])

    try:
        with model.base_model.register_forward_hook(stop):
            return model(**inputs).logits
    except _States as states:
        ends = (inputs["input_ids"] == model.config.eos_token_id) * inputs.get(MASK, 1)
        return model.classification_head(_at_last_token(states.args[0], ends))


def takes_single_rows(model: Any) -> bool:
    if reads_end_token(model):
        return True
    classifies = type(model).__name__.endswith("ForSequenceClassification") and _head(model) is not None
    lacks_padding = getattr(getattr(model, "config", None), "pad_token_id", 0) is None
    return classifies and lacks_padding and "pad_token_id" in inspect.unwrap(type(model).forward).__code__.co_names


def classify(model: Any, inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
    if reads_end_token(model):
        return {"logits": _classify_at_end(model, inputs)}
    states = model.base_model(**inputs)[0]
    if MASK not in inputs:
        return {"logits": _head(model)(states[:, -1])}
    return {"logits": _at_last_token(_head(model)(states), inputs[MASK])}


def allow_batches(model: Any) -> None:
    """Make the model's own forward() take padded batches, for fine-tuning. Its config stays as it is."""
    if takes_single_rows(model) and not reads_end_token(model):
        model.register_forward_pre_hook(_name_no_token)
        model.base_model.register_forward_hook(_move_to_end, with_kwargs=True)
        model.register_forward_hook(_forget_token, always_call=True)


def _name_no_token(model: Any, _: Any) -> None:
    """No input has the id -1, so transformers then reads every row at its last position."""
    if model.config.pad_token_id is None:
        model.config.pad_token_id = -1


def _forget_token(model: Any, *_: Any) -> None:
    if model.config.pad_token_id == -1:
        model.config.pad_token_id = None


def _move_to_end(base: Any, _: Any, inputs: dict[str, Any], result: Any) -> None:
    if base.config.pad_token_id == -1 and inputs.get(MASK) is not None:
        states = result.last_hidden_state
        result.last_hidden_state = torch.cat([states[:, :-1], _at_last_token(states, inputs[MASK])[:, None]], 1)


def _at_last_token(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    last = (torch.arange(values.shape[1], dtype=torch.int32) * mask.to(torch.int32)).argmax(-1)
    return values[torch.arange(values.shape[0]), last]


def single_rows(batch: dict[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    """Yield each row as a batch of one, without the padding at its end."""
    for row in range(len(next(iter(batch.values())))):
        end = int(batch[MASK][row].cumsum(0).argmax()) + 1 if MASK in batch else None
        yield {name: values[row : row + 1, :end] for name, values in batch.items()}


def _head(model: Any) -> Any:
    return getattr(model, "score", getattr(model, "classifier", None))
