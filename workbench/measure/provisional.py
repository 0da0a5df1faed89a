"""Scores the rows that have been answered so far, so that there is a figure to show while the others are run."""

import time

import numpy as np

from workbench.checkpoints import ModelFiles
from workbench.core import Examples
from workbench.core.progress import share
from workbench.scoring import OutputPairs, Scorer

FEWEST_ROWS = 30
GROWTH = 1.5
"""Each figure rests on this many times the rows of the one before, so all of them together cost little."""
SECONDS_BETWEEN = 0.75
MAX_KEPT_BYTES = 50_000_000


def sharing_scores(pairs: OutputPairs, scorer: Scorer, examples: Examples, files: ModelFiles) -> OutputPairs:
    """Pass on the outputs, and now and then share the quality of the examples that they cover so far."""
    total = len(examples.texts)
    rows_each = scorer.rows_for_pair if examples.pairs else 1

    kept: list[tuple[np.ndarray, np.ndarray]] = []
    kept_bytes = 0
    due = FEWEST_ROWS
    shared_at = time.monotonic()
    for ours, theirs in pairs:
        yield ours, theirs
        kept_bytes += ours.nbytes + theirs.nbytes
        if examples.queries or not scorer.scores_part_way or kept_bytes > MAX_KEPT_BYTES:
            continue  # a query is scored against all documents, so part of them gives no figure
        kept.append((ours.copy(), theirs))
        done, rest = divmod(len(kept), rows_each)
        if not rest and due <= done < total and time.monotonic() - shared_at >= SECONDS_BETWEEN:
            quality = scorer.score(iter(kept), examples.take(range(done)), files).quality
            if np.isfinite([quality.figure, *quality.interval]).all():
                share(quality.model_copy(update={"out_of": total}))
            due = round(GROWTH * done)
            shared_at = time.monotonic()
