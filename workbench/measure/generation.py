"""Checks and times a language model that writes with a key-value cache."""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from workbench.core import Fault, Generation
from workbench.measure.verification import TOLERANCE, Case
from workbench.tasks import MASK, Inputs
from workbench.workspace.generate import PAST, Writer, greedy

STEPS = 24
CHUNK = 3
"""A check ends in so many single tokens, after a piece of several."""
LONGEST = 1200
PROMPT = 32
NEW = 32
ROUNDS = 3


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


def expected_steps(model: Any, inputs: Inputs) -> Iterator[Case]:
    """Yield batches that are padded on the left, with the last logits of each row when it is read whole and alone.

    The last batch crosses the model's sliding window in its single steps, and then goes well past it.
    """
    import torch

    window = getattr(model.config, "sliding_window", None) or 0
    past_window = [[window + STEPS // 2], [window + 3 * STEPS, window + STEPS]] * (0 < window < LONGEST)
    for lengths in ([STEPS + 8], [STEPS + 30, STEPS + 1, STEPS + 13], *past_window):
        batch = inputs.shaped([inputs.max_length] * len(lengths))
        rows = [
            np.resize(ids, min(n, model.config.max_position_embeddings))
            for ids, n in zip(batch["input_ids"], lengths, strict=True)
        ]
        with torch.no_grad():
            logits = [model(torch.tensor(row[None]), logits_to_keep=STEPS).logits.numpy() for row in rows]
        ids = np.array([np.pad(row, (max(map(len, rows)) - len(row), 0), constant_values=-1) for row in rows])
        yield {"input_ids": ids.clip(0), MASK: (ids >= 0).astype(np.int64)}, np.concatenate(logits)


def check_steps(session: Any, case: Case) -> float:
    """Return the largest relative difference when the batch is read piece by piece, or raise a Fault."""
    (batch, expected) = case
    writer = Writer(session)
    total = batch[MASK].shape[1]
    steps = expected.shape[1]
    ends = sorted({max(total - steps - CHUNK, 1), *range(max(total - steps, 1), total + 1)})
    pieces = zip([0, *ends], ends, strict=False)
    last = [writer.read(batch["input_ids"][:, a:b], batch[MASK][:, a:b])[:, -1].copy() for a, b in pieces]
    error = float(np.abs(np.stack(last[-steps:], 1) - expected).max() / np.abs(expected).max(initial=1))
    if not error <= TOLERANCE:
        message = (
            f"With its cache, on a batch of {len(expected)} with length {total}, "
            f"the export is {error:.2g} away from the original."
        )
        raise Fault("output-mismatch", message, "Do not use this export. Leave kv_cache out.")
    return error


def time_writing(session: Any, model: Any, prompt: list[int], pause: float) -> Generation:
    """Let the export and PyTorch take turns at writing, and return the medians."""

    def timed(start: Callable[[], Any]) -> tuple[float, float]:
        time.sleep(pause)  # the other's threads spin for a while
        times = [time.perf_counter()] + [time.perf_counter() for _ in islice(greedy(start(), prompt), 1 + new)]
        return 1000 * (times[1] - times[0]), new / (times[-1] - times[1])

    new = max(1, min(NEW, model.config.max_position_embeddings - len(prompt)))
    starts = (lambda: Writer(session)), (lambda: TorchWriter(model))
    for start in starts:
        list(islice(greedy(start(), prompt), 2))  # the first calls load and allocate
    ours, theirs = np.median([list(map(timed, starts)) for _ in range(ROUNDS)], axis=0)
    writer = Writer(session)
    writer.read(np.array([prompt[:1]]))
    return Generation(
        prompt_tokens=len(prompt),
        new_tokens=new,
        first_token_ms=ours[0],
        tokens_per_second=ours[1],
        baseline_first_token_ms=theirs[0],
        baseline_tokens_per_second=theirs[1],
        cache_bytes_per_token=sum(x.nbytes for name, x in writer.feed.items() if name.startswith(PAST)),
    )
