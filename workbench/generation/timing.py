"""Times an export and its original as they write."""

import time
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from workbench.core import Generation
from workbench.generation.loop import PAST, Writer, greedy
from workbench.generation.original import TorchWriter

PROMPT_TOKENS = 32
NEW_TOKENS = 32
ROUNDS = 3


def time_writing(session: Any, model: Any, prompt: list[int], pause: float) -> Generation:
    """Let the export and PyTorch take turns at writing, and return the medians."""
    new_tokens = max(1, min(NEW_TOKENS, model.config.max_position_embeddings - len(prompt)))

    def timed(new_writer: Callable[[], Any]) -> tuple[float, float]:
        """Return the milliseconds until the first token, and the tokens a second after it."""
        time.sleep(pause)  # the other's threads spin for a while
        start = time.perf_counter()
        times = [time.perf_counter() for _ in islice(greedy(new_writer(), prompt), 1 + new_tokens)]
        return 1000 * (times[0] - start), new_tokens / (times[-1] - times[0])

    new_writers = [lambda: Writer(session), lambda: TorchWriter(model)]
    for new_writer in new_writers:
        list(islice(greedy(new_writer(), prompt), 2))  # the first calls load and allocate
    ours, theirs = np.median([list(map(timed, new_writers)) for _ in range(ROUNDS)], axis=0)
    writer = Writer(session)
    writer.read(np.array([prompt[:1]]))
    return Generation(
        prompt_tokens=len(prompt),
        new_tokens=new_tokens,
        first_token_ms=ours[0],
        tokens_per_second=ours[1],
        baseline_first_token_ms=theirs[0],
        baseline_tokens_per_second=theirs[1],
        cache_bytes_per_token=sum(x.nbytes for name, x in writer.feed.items() if name.startswith(PAST)),
    )
