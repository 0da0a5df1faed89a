"""Measures the second moments that narrowing needs, by running the calibration text forwards and backwards."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.core import track
from workbench.inputs import Inputs
from workbench.models.heads import attentions
from workbench.models.loading import TaskModule, tensors
from workbench.models.stream import Segment, find_segments
from workbench.prune.hooks import BATCH_TOKENS, fast_floats, flushing_denormals, mask_of, unpadded
from workbench.prune.narrowing import Moments
from workbench.prune.ranking import token_importance


@dataclass
class StreamMoments:
    """The moments of each segment of the residual stream, and of each attention's keys and values."""

    segments: list[Moments]
    keys: list[Moments]
    values: list[Moments]

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(len(segment.states) for segment in self.segments)

    def save(self, file: Path) -> None:
        torch.save(self, file)

    @classmethod
    def load(cls, file: Path) -> "StreamMoments":
        with torch.serialization.safe_globals([cls, Moments]):
            return torch.load(file, weights_only=True)


class _Observation(NamedTuple):
    """States from one place in the model, and the moments that they count towards."""

    states: Tensor
    moments: Moments


def add_tokens(moments: Moments, states: Tensor, gradients: Tensor) -> None:
    """Add states and their gradients, each of shape (tokens, width), to the moments.

    A token's state counts more if the token moves the answer more. Its gradient counts less by the same factor, so that
    its importance is not counted twice.
    """
    per_head = moments.states.ndim == 3
    if not per_head:  # the residual stream counts as LayerNorm sees it
        deviation = states.std(1, keepdim=True) + 1e-12
        states = states / deviation
        gradients = gradients * deviation

    token_weights = token_importance(gradients)[:, None].sqrt() + 1e-12  # (tokens, 1)
    states = states * token_weights
    gradients = gradients / token_weights

    if per_head:
        heads = len(moments.states)
        states = states.unflatten(1, (heads, -1)).transpose(0, 1)  # (heads, tokens, head size)
        gradients = gradients.unflatten(1, (heads, -1)).transpose(0, 1)
    moments.states += states.mT @ states
    moments.gradients += gradients.mT @ gradients


def segments_of(module: TaskModule, inputs: Inputs) -> list[Segment]:
    """Find the segments of the model's residual stream, by running it on one short example."""
    example = inputs.shaped([inputs.lengths[0] + 2])
    return find_segments(module.model, lambda: module.run(example))


def measure(module: TaskModule, inputs: Inputs) -> StreamMoments:
    """Return the model's moments on these examples."""
    segments = segments_of(module, inputs)
    measured = StreamMoments(segments=[], keys=[], values=[])
    observations: list[_Observation] = []

    def observe_input(moments: Moments, _layer: Any, args: tuple[Tensor, ...]) -> None:
        observations.append(_Observation(args[0].requires_grad_(), moments))

    def observe_output(moments: Moments, _layer: Any, _args: Any, output: Tensor) -> None:
        observations.append(_Observation(output.requires_grad_(), moments))

    with ExitStack() as hooks, flushing_denormals():
        for segment in segments:
            moments = _zero_moments(segment.width, segment.width)
            measured.segments.append(moments)
            # All the readers get the same tensor, so the first stands for the rest.
            for layer in (*segment.readers[:1], *segment.branches, segment.end):
                hooks.enter_context(layer.register_forward_pre_hook(partial(observe_input, moments)))

        for attention in attentions(module.model):
            size = attention.head_size
            for layer, collected in ((attention.key, measured.keys), (attention.value, measured.values)):
                heads = len(layer.weight) // size
                moments = _zero_moments(heads, size, size)
                collected.append(moments)
                hooks.enter_context(layer.register_forward_hook(partial(observe_output, moments)))

        for group in track(inputs.by_length(2 * BATCH_TOKENS), "following the gradients"):
            observations.clear()
            batch = tensors(inputs.batch(group))
            mask = mask_of(batch)
            with fast_floats():
                output = module(**batch)
            signal = module.task.scorer.pruning_signal(output.float(), mask)
            gradients = torch.autograd.grad(signal.sum(), [observation.states for observation in observations])
            for (states, moments), gradient in zip(observations, gradients, strict=True):
                add_tokens(moments, unpadded(states.detach(), mask).float(), unpadded(gradient, mask).float())
    return measured


def _zero_moments(*shape: int) -> Moments:
    return Moments(states=torch.zeros(shape), gradients=torch.zeros(shape))
