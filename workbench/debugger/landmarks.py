"""Lists the tensors that two graphs may have in common, going by their structure alone.

They are the outputs, what goes into and comes out of each product, the rows of embedding tables, and the residual
stream. `pairing.py` then chooses among the options for each by their values.
"""

from itertools import product as combinations
from typing import NamedTuple

import onnx_ir as ir

from workbench.debugger.flow import Flow, operands
from workbench.debugger.products import Product, earlier_forms, input_forms
from workbench.quantize.embeddings import lookups


class Landmark(NamedTuple):
    """Some values of the subject and some of the original, the likeliest first. One of each may be the same tensor."""

    ours: list[ir.Value]
    theirs: list[ir.Value]
    is_certain: bool = True
    """Whether the structure shows that they correspond, even if their values are far apart."""

    def options(self) -> list[tuple[ir.Value, ir.Value]]:
        return list(combinations(self.ours, self.theirs))


def shared_outputs(subject: Flow, original: Flow) -> list[tuple[ir.Value, ir.Value]]:
    """Return the two graphs' first outputs, and then the others that have the same name in both."""
    theirs = {value.name: value for value in original.graph.outputs[1:]}
    namesakes = [(value, theirs[value.name]) for value in subject.graph.outputs[1:] if value.name in theirs]
    return [(subject.graph.outputs[0], original.graph.outputs[0]), *namesakes]


def landmarks(subject: Flow, original: Flow, matches: dict[Product, Product]) -> list[Landmark]:
    """Return the landmarks in the order in which the original computes them."""
    found = []
    for ours, theirs in matches.items():
        found.append(Landmark(input_forms(ours, subject), input_forms(theirs, original)))
        found.append(_results(ours, theirs))
    found = [landmark for landmark in found if landmark.ours and landmark.theirs]

    outputs = shared_outputs(subject, original)
    our_stages = _stages(subject, {ours.node: original.position[theirs.node] for ours, theirs in matches.items()})
    their_stages = _stages(original, {theirs.node: original.position[theirs.node] for theirs in matches.values()})
    our_streams = _streams(subject, [value for landmark in found for value in landmark.ours])
    for stream in _streams(original, [value for landmark in found for value in landmark.theirs]):
        alike = [value for value in our_streams if our_stages[value] == their_stages[stream]]
        found.append(Landmark([form for value in alike for form in earlier_forms(value)], earlier_forms(stream)))

    before_any_product = [value for value in subject.named.values() if our_stages.get(value) == 0]
    for lookup in lookups(original.graph):
        if lookup.outputs[0] in original.varying:
            found.append(Landmark(before_any_product, [lookup.outputs[0]], is_certain=False))

    for our_output, their_output in outputs:  # an output is never passed over for an earlier form of it
        found = [x for x in found if our_output not in x.ours or not x.is_certain]
        found = [x for x in found if set(x.theirs).isdisjoint(earlier_forms(their_output))]
    found += [Landmark([ours], [theirs]) for ours, theirs in outputs]
    return sorted(found, key=lambda landmark: original.position.get(landmark.theirs[0].producer(), -1))


def _results(ours: Product, theirs: Product) -> Landmark:
    """A fused graph adds the bias inside the next operator, so the result is then taken ahead of it in both."""
    if ours.shape[1] == theirs.shape[1]:
        if ours.after_bias and theirs.after_bias:
            return Landmark([ours.after_bias], [theirs.after_bias])
        if ours.before_bias and theirs.before_bias:
            return Landmark([ours.before_bias], [theirs.before_bias])
    return Landmark([], [])


def _stages(flow: Flow, numbers: dict[ir.Node, int]) -> dict[ir.Value, int]:
    """Return, for each varying value, one more than the highest number of any product that leads to it, or else 0."""
    stages: dict[ir.Value, int] = {}
    for node in flow.graph:
        if node.outputs[0] in flow.varying:
            inherited = [stages.get(value, 0) for value in operands(node)]
            stages |= dict.fromkeys(node.outputs, max(numbers.get(node, -1) + 1, *inherited))
    return stages


def _streams(flow: Flow, others: list[ir.Value]) -> list[ir.Value]:
    """Return the activations that pass from one layer to a later one and are no landmark yet: the residual stream."""
    known = {*others, *flow.graph.outputs}
    owners: dict[ir.Node, ir.Value] = {}
    for end in sorted(known, key=lambda value: flow.position.get(value.producer(), -1)):
        for node in flow.nodes_for([end], known, shapes=False):
            owners.setdefault(node, end)

    activations = _activations(flow)
    streams = []
    for node, owner in owners.items():
        for value in operands(node) if node.outputs[0] in flow.varying else ():
            if value in activations and owners.get(value.producer(), owner) is not owner:
                streams.append(value)
    return [value for value in dict.fromkeys(streams) if known.isdisjoint(earlier_forms(value))]


def _activations(flow: Flow) -> set[ir.Value]:
    """Return the varying values that weights have gone into. A mask is passed from layer to layer too, and is none."""
    weighted = {value for value in flow.graph.initializers.values() if len(value.const_value.shape) > 1}
    weighted = {value for value in weighted if value.const_value.size > max(value.const_value.shape)}
    for node in flow.graph:
        is_only_a_shape = node.outputs[0] not in flow.varying and node.outputs[0] not in flow.stored
        if not is_only_a_shape and not weighted.isdisjoint(operands(node)):
            weighted.update(node.outputs)
    return weighted & flow.varying
