"""A close look at one layer: its histograms, its worst channels, and its error token by token."""

import numpy as np

from workbench.core import Detail, Histogram, Rounding
from workbench.debugger.distance import Ruler
from workbench.debugger.rounding import Rounded

BINS = 48
CHANNELS = 5
MOST_VALUES = 100_000
"""A histogram of a larger tensor counts evenly spaced values, and its extremes."""


def detail_of(
    ours: np.ndarray, theirs: np.ndarray, rounded: Rounded | None, ruler: Ruler, words: list[list[str]]
) -> Detail:
    """`words` holds each row's real tokens as text."""
    our_vectors = ruler.vectors(ours)
    their_vectors = ruler.vectors(theirs)
    original, subject = _histograms(their_vectors, our_vectors)
    by_token = ruler.by_token(theirs) is not None and len(their_vectors) == sum(map(len, words))
    return Detail(
        original=original,
        subject=subject,
        rounding=_rounding(rounded) if rounded else None,
        channels=_worst_channels(our_vectors, their_vectors),
        tokens=_worst_example(ruler.errors(ours, theirs), words) if by_token else (),
    )


def _histograms(*arrays: np.ndarray, bounds: tuple[float, ...] = ()) -> list[Histogram]:
    """Return a histogram of each array, over bins that cover them all and the bounds."""
    samples = []
    for array in arrays:
        step = array.size // MOST_VALUES * 2 + 1  # odd, or it would meet only some of the channels
        sample = np.append(array.ravel()[::step], (array.min(), array.max())).astype(float)
        samples.append(sample[np.isfinite(sample)])
    edges = np.histogram_bin_edges(np.concatenate([*samples, bounds]), BINS)
    counts = [np.histogram(sample, edges)[0].tolist() for sample in samples]
    return [Histogram(counts=each, low=edges[0], high=edges[-1], grid=()) for each in counts]


def _rounding(rounded: Rounded) -> Rounding:
    before, after = _histograms(rounded.before, rounded.after, bounds=(rounded.low, rounded.high))
    return Rounding(
        node=rounded.node.outputs[0].name,
        low=rounded.low,
        high=rounded.high,
        clipped=100 * rounded.clipped,
        error=100 * rounded.error,
        before=before,
        after=after,
    )


def _worst_channels(ours: np.ndarray, theirs: np.ndarray) -> tuple[tuple[int, float], ...]:
    with np.errstate(all="ignore"):
        differences = np.nan_to_num(np.subtract(ours, theirs, dtype=np.float32), nan=np.inf)
    squares = np.einsum("ij,ij->j", differences, differences, dtype=float)
    worst = np.argsort(-squares)[:CHANNELS]
    return tuple((int(channel), float(100 * squares[channel] / squares.sum())) for channel in worst if squares[channel])


def _worst_example(errors: np.ndarray, words: list[list[str]]) -> tuple[tuple[str, float], ...]:
    by_row = np.split(100 * errors, np.cumsum([len(row) for row in words])[:-1])
    worst = int(np.argmax([np.square(row).mean() if len(row) else 0 for row in by_row]))
    return tuple(zip(words[worst], by_row[worst].tolist(), strict=True))
