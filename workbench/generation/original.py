"""The PyTorch model as a writer, and both models writing side by side."""

from collections.abc import Iterator
from itertools import islice, takewhile, zip_longest
from typing import Any

import numpy as np

from workbench.core import WorkbenchError
from workbench.generation.loop import Writer, end_ids, greedy

Texts = dict[str, list[str]]
"""The text of each new token, under "original" and under "run"."""


class TorchWriter:
    """The PyTorch model, with its own cache, behind the same method as `Writer`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.cache = None

    def read(self, ids: np.ndarray) -> np.ndarray:
        import torch

        with torch.inference_mode():
            result = self.model(torch.tensor(ids), cache=self.cache, use_cache=True, logits_to_keep=1)
        self.cache = result.cache
        return result.logits.numpy()


def prompt_ids(tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    """Return the prompt's tokens. With `chat`, a model that has a chat template gets it as a message."""
    if not (chat and tokenizer.chat_template):
        return tokenizer(prompt)["input_ids"]
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
    )
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def side_by_side(
    session: Any, model: Any, tokenizer: Any, prompt: list[int], count: int, longest: int
) -> Iterator[Texts]:
    """Yield all that both have written, after each of up to `count` tokens. A text ends at `longest` tokens."""
    room = min(model.config.max_position_embeddings, longest) - len(prompt)
    if room < 1:
        raise WorkbenchError(f"The prompt has {len(prompt):,} tokens, which leaves no room to write. Shorten it.")
    ends = end_ids(model.generation_config.to_dict(), model.config.to_dict())
    writers = {"original": TorchWriter(model), "run": Writer(session)}
    streams = [islice(greedy(writer, prompt), min(count, room)) for writer in writers.values()]
    written: dict[str, list[int]] = {name: [] for name in writers}
    texts: Texts = {name: [] for name in writers}
    yield texts
    for tokens in zip_longest(*(takewhile(lambda token: token not in ends, stream) for stream in streams)):
        for name, token in zip(writers, tokens, strict=True):
            if token is not None:  # a character can take several tokens, and shows with the last of them
                written[name].append(token)
                whole = tokenizer.decode(written[name], clean_up_tokenization_spaces=False).rstrip("\ufffd")
                texts[name].append(whole[sum(map(len, texts[name])) :])
        yield texts
