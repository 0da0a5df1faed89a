"""Finds the tensors that both graphs compute, without the help of any name.

Error grows downstream, until no tensor resembles its counterpart. So the graphs are walked together, and at each pair
the subject goes on from the original's tensor. It is then never more than one layer away from the right values.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from workbench.core import track
from workbench.debugger.distance import NOISE, Ruler, is_float, same_layout
from workbench.debugger.flow import READ_ONLY_THE_SHAPE, Flow, Tensors, operands
from workbench.debugger.landmarks import Landmark
from workbench.debugger.links import Link
from workbench.inputs import Batch
from workbench.measure.verification import TOLERANCE

CLEARLY = 2
"""One error is clearly larger than another if it is so many times as large."""
HEALED = 1e-3
"""An error that shrinks to this share of itself in one layer was none."""
UNRELATED = 0.5
"""Tensors that are further apart than this are paired only if the structure says that they correspond."""


@dataclass(eq=False)
class Pair:
    ours: ir.Value
    theirs: ir.Value
    expected: np.ndarray
    """What the original computes here."""
    our_shape: tuple[int, ...]
    our_type: np.dtype

    def link(self) -> Link:
        shapes = {"our_shape": self.our_shape, "their_shape": self.expected.shape}
        return Link(ours=self.ours.name, theirs=self.theirs.name, our_type=self.our_type.name, **shapes)

    def as_ours(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(self.our_shape).astype(self.our_type, copy=False)

    def as_theirs(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(self.expected.shape).astype(self.expected.dtype, copy=False)


def pair_up(subject: Flow, original: Flow, landmarks: list[Landmark], batch: Batch) -> list[Pair]:
    """Return the pairs in an order in which both graphs can compute them."""
    walk = _Walk(subject, original, batch)
    for landmark in track(landmarks, "pairing tensors"):
        walk.visit(landmark)
    return walk.pairs


def paired_again(subject: Flow, original: Flow, links: Sequence[Link], batch: Batch) -> list[Pair]:
    """Return the pairs that an earlier walk has found."""
    theirs = [original.named[link.theirs] for link in links]
    arrays = original.part(theirs)(original.feed(batch))
    return [
        Pair(subject.named[link.ours], value, array, link.our_shape, np.dtype(link.our_type))
        for link, value, array in zip(links, theirs, arrays, strict=True)
    ]


class _Walk:
    def __init__(self, subject: Flow, original: Flow, batch: Batch) -> None:
        self.subject = subject
        self.original = original
        self.ruler = Ruler.of(batch)
        self.pairs: list[Pair] = []
        self.fed = subject.feed(batch)
        self.expected = original.feed(batch)
        self.unlike: dict[ir.Value, np.ndarray] = {}
        """What the subject itself computes at each pair where that is not the original's tensor."""

    def visit(self, landmark: Landmark) -> None:
        if any(value in self.expected for value in landmark.theirs):
            return
        theirs = _compute(self.original, landmark.theirs, self.expected)
        if not theirs:
            return
        as_read = list(theirs.values())[-1]  # an earlier form may still be split into heads
        theirs = {value: array for value, array in theirs.items() if same_layout(array, as_read)}
        ours = _compute(self.subject, [value for value in landmark.ours if value not in self.fed], self.fed)
        errors = {
            (our, their): self.ruler.error(ours[our], theirs[their])
            for our, their in landmark.options()
            if our in ours and their in theirs and same_layout(ours[our], theirs[their])
        }
        if not errors or (min(errors.values()) > UNRELATED and not landmark.is_certain):
            return
        good_enough = CLEARLY * min(errors.values()) + NOISE
        our, their = next(option for option, error in errors.items() if error <= good_enough)

        pair = Pair(our, their, theirs[their], ours[our].shape, ours[our].dtype)
        computed = self._without_false_pairs(pair, ours[our])
        self.pairs.append(pair)
        self.expected[their] = pair.expected
        self.fed[our] = pair.as_ours(pair.expected)
        if self.ruler.error(computed, pair.expected) > TOLERANCE:
            self.unlike[our] = computed

    def _without_false_pairs(self, pair: Pair, computed: np.ndarray) -> np.ndarray:
        """Drop the pairs just ahead of this one if the subject's own tensors there prove to be right for it.

        A tool may move a factor from one layer to another. The tensors between them then differ, and nothing is wrong.
        """
        nodes = self.subject.nodes_for([pair.ours], self.fed, shapes=False)
        read = {value for node in nodes if node.op_type not in READ_ONLY_THE_SHAPE for value in operands(node)}
        own = {value: array for value, array in self.unlike.items() if value in read}
        if not own:
            return computed
        (again,) = self.subject.part([pair.ours], self.fed, optimized=False)(self.fed | own)
        error = self.ruler.error(again, pair.expected)
        does_better = CLEARLY * error + TOLERANCE < self.ruler.error(computed, pair.expected)
        heals = error < HEALED * min(self.ruler.error(array, self.fed[value]) for value, array in own.items())
        if not (does_better or heals):
            return computed
        for false in [earlier for earlier in self.pairs if earlier.ours in own]:
            self.pairs.remove(false)
            del self.fed[false.ours], self.expected[false.theirs], self.unlike[false.ours]
        return again


def _compute(flow: Flow, values: list[ir.Value], known: Tensors) -> dict[ir.Value, np.ndarray]:
    """Return those of the values that are float tensors, or none if their nodes do not run by themselves."""
    values = [value for value in dict.fromkeys(values) if value.producer() is not None]
    with suppress(Exception):
        arrays = flow.part(values, known, optimized=False)(known)
        return {value: array for value, array in zip(values, arrays, strict=True) if is_float(array)}
    return {}
