"""Checks an encoder-decoder's graphs, fed token by token, against the original that reads each answer whole.

Then both write freely, which checks that the loop follows the checkpoint's generation settings.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from workbench.core import Fault
from workbench.generation import original_answers
from workbench.generation.answering import Answerer
from workbench.inputs import DECODER_IDS, Batch, Inputs

Case = tuple[Batch, np.ndarray]
STEPS = 24
CHUNK = 3
"""After the first token comes a piece of so many, and the rest come singly."""
FAR = 140
"""One answer is this long, to reach past the distance up to which T5 tells positions apart."""
COMPARED = 8
"""The logits of so many evenly spaced steps are kept. A wrong cache shows at every step after the fault."""
MARGINS = "margins"


def _batches(inputs: Inputs) -> list[Batch]:
    """Return one row alone, and several that need padding."""
    return [inputs.shaped([14]), inputs.shaped([31, 6, 19])]


def _compared(length: int) -> np.ndarray:
    return np.linspace(0, length - 1, COMPARED).astype(int)


def expected_steps(model: Any, inputs: Inputs) -> Iterator[Case]:
    """Yield batches with long answers of random tokens, and the logits when they are read whole, with no cache."""
    import torch

    rng = np.random.default_rng(0)
    longest = original_answers.settings_of(model)["max_length"]
    for batch, length in zip(_batches(inputs), (FAR, STEPS), strict=True):
        shape = (len(batch[DECODER_IDS]), min(length, longest))
        batch[DECODER_IDS] = rng.integers(model.get_output_embeddings().out_features, size=shape)
        with torch.no_grad():
            logits = model(**{name: torch.tensor(values) for name, values in batch.items()}, use_cache=False).logits
        yield batch, logits[:, _compared(shape[1])].numpy()


def check_steps(answerer: Answerer, case: Case, tolerance: float) -> float:
    """Return the largest relative difference when the answers are read piece by piece, or raise a Fault."""
    batch, expected = case
    ids = batch[DECODER_IDS]
    rows, length = ids.shape
    known = answerer.encode(batch)
    edges = sorted({0, 1, *range(min(1 + CHUNK, length), length + 1)})
    logits = np.concatenate([answerer.read(known, ids[:, start:end]) for start, end in pairwise(edges)], axis=1)
    error = float(np.abs(logits[:, _compared(length)] - expected).max() / np.abs(expected).max(initial=1))
    if not error <= tolerance:
        message = f"With its cache, over {length} tokens on a batch of {rows}, "
        message += f"the export is {error:.2g} away from the original."
        raise Fault("output-mismatch", message, "Do not use this export. Give the model as a module instead.")
    return error


def expected_answers(model: Any, inputs: Inputs) -> Iterator[Case]:
    """Yield batches with the original's own answers, and with the margin by which each token was chosen."""
    for batch in _batches(inputs):
        written = original_answers.generate(model, batch, with_margins=True, max_new_tokens=STEPS)
        assert written.margins is not None
        yield batch | {MARGINS: written.margins}, written.tokens


def check_answers(answerer: Answerer, case: Case, tolerance: float) -> None:
    """Raise a Fault if an answer departs from the original's, unless it does so where two tokens were tied."""
    batch, expected = case
    written = answerer.write(batch, max_new_tokens=STEPS)
    for ours, theirs, margins in zip(written, expected, batch[MARGINS], strict=True):
        steps = min(len(ours), len(theirs))
        departures = np.flatnonzero(ours[:steps] != theirs[:steps])
        if departures.size and margins[departures[0]] > tolerance:
            at = departures[0]
            message = f"As token {at + 1} of an answer, the export writes {ours[at]} and the original {theirs[at]}, "
            message += "though their logits agree. The checkpoint has a generation setting that is not followed here."
            raise Fault("output-mismatch", message, "Remove unusual settings from its generation_config.json.")
