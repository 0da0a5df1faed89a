"""Narrows a model: its residual stream is carried in fewer dimensions, so every matrix in it loses a side.

The keys and the values of each attention head are narrowed in the same way. `narrowing.py` has the mathematics.
"""

from workbench.core import track
from workbench.inputs import Inputs
from workbench.models.heads import attentions
from workbench.models.loading import TaskModule
from workbench.models.stream import Basis, change_basis
from workbench.prune import narrowing
from workbench.prune.stream_moments import StreamMoments, segments_of


def narrow(module: TaskModule, inputs: Inputs, moments: StreamMoments, width: int) -> list[int]:
    """Narrow the model in place, and return the new width of each segment of its residual stream."""
    ranked = [narrowing.rank_directions(narrowing.without_mean(segment)) for segment in track(moments.segments)]
    widths = narrowing.allocate_widths([directions.importance for directions in ranked], width)

    bases = []
    for directions, segment_width in zip(ranked, widths, strict=True):
        basis = narrowing.leading_basis(directions, segment_width - 1)  # the mean takes the last place
        bases.append(narrowing.with_mean(basis))

    stream_share = width / moments.widths[0]
    for attention, keys, values in zip(attentions(module.model), moments.keys, moments.values, strict=True):
        size = narrowing.narrowed_head_size(attention.head_size, stream_share)
        attention.change_basis(narrowing.head_bases(keys, size), narrowing.head_bases(values, size))

    change_basis(module.model, segments_of(module, inputs), bases)
    return widths


def spread_outliers(module: TaskModule, inputs: Inputs) -> None:
    """Rotate each segment of the residual stream at random, which changes no output.

    Its largest directions are then spread over all the channels, so that INT8 meets no outliers.
    """
    segments = segments_of(module, inputs)
    bases = []
    for seed, segment in enumerate(segments):
        rotation = narrowing.random_rotation(segment.width - 1, seed)
        bases.append(narrowing.with_mean(Basis(encode=rotation.T, decode=rotation)))
    change_basis(module.model, segments, bases)
