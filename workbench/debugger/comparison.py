"""The whole comparison of two graphs on one batch, from pairing their tensors to a record for each layer."""

from collections.abc import Mapping

import onnx_ir as ir

from workbench.core import Fault, TracedLayer
from workbench.core.progress import in_lanes
from workbench.debugger.blame import Inquiry
from workbench.debugger.details import detail_of
from workbench.debugger.distance import Ruler
from workbench.debugger.effects import Experiment, Layer, cut_into_layers
from workbench.debugger.flow import Flow
from workbench.debugger.landmarks import landmarks, shared_outputs
from workbench.debugger.matching import match
from workbench.debugger.naming import name_layers
from workbench.debugger.pairing import Pair, pair_up
from workbench.debugger.products import Product, find_products
from workbench.graph.edit import layer_of
from workbench.inputs import Batch


class Comparison:
    def __init__(self, subject: Flow, original: Flow, batch: Batch) -> None:
        self.subject = subject
        self.original = original
        self.batch = batch
        self.our_products = find_products(subject)
        self.their_products = find_products(original)
        self.matches = match(self.our_products, self.their_products)
        self.pairs = pair_up(subject, original, landmarks(subject, original, self.matches), batch)

    def traced_layers(self, words: list[list[str]], given_names: Mapping[str, str]) -> tuple[list[TracedLayer], float]:
        """Measure and judge each layer. Return them, and the percentage of error in the worst of the outputs.

        `given_names` has the name that each of the subject's values has in its file.
        """
        layers = cut_into_layers(self.subject, self.original, self.pairs, self.batch)
        trial = Experiment(layers, self._outputs(), Ruler.of(self.batch))
        names = name_layers(layers)

        def examine(index: int) -> TracedLayer:
            layer = layers[index]
            fed = trial.fed(layer)
            effects = trial.effects(layer, fed)
            inquiry = Inquiry(layer, names[index].kind, fed, trial, self.matches)
            blame = inquiry.blame()
            return TracedLayer(
                **names[index]._asdict(),
                **{figure: 100 * error for figure, error in effects._asdict().items()},
                nodes=_output_names(_shown_nodes(layer), given_names),
                from_weights=100 * blame.from_weights,
                bits=inquiry.bits,
                cause=blame.cause,
                why=blame.why,
                is_faulty=blame.is_faulty,
                detail=detail_of(fed, layer.pair.expected, blame.rounded, trial.ruler, words),
            )

        traced = in_lanes(examine, range(len(layers)), self.subject.threads, "swapping one layer at a time")
        return list(traced), 100 * trial.error

    def _outputs(self) -> list[Pair]:
        outputs = shared_outputs(self.subject, self.original)
        paired = [pair for pair in self.pairs if (pair.ours, pair.theirs) in outputs]
        if not paired:
            raise Fault("output-mismatch", "The two models have no output of floats to compare.", "Export the scores.")
        return paired

    def unpaired(self) -> tuple[str, ...]:
        """Return a sentence on the products of each graph whose results have no counterpart."""
        ours = _without_pair(self.our_products, {pair.ours for pair in self.pairs})
        theirs = _without_pair(self.their_products, {pair.theirs for pair in self.pairs})
        sentences = []
        for whose, alone, every in (("file", ours, self.our_products), ("original", theirs, self.their_products)):
            if alone:
                names = [layer_of(product.node) or product.node.outputs[0].name for product in alone]
                listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
                sentences.append(
                    f"The results of {len(alone)} of the {whose}'s {len(every)} linear layers and convolutions have no "
                    f"counterpart, as happens when layers are fused or pruned: {listed}. "
                    "Each is judged together with the nodes that follow it."
                )
        return tuple(sentences)


def _without_pair(products: list[Product], paired: set[ir.Value]) -> list[Product]:
    return [x for x in products if not _reaches(x.node.outputs[0], paired)]


def _reaches(value: ir.Value, paired: set[ir.Value]) -> bool:
    """Return whether the value leads to a paired one through nothing but a bias, scaling, rounding and reshaping."""
    steps = ("Add", "Sum", "Mul", "Cast", "Identity", "Reshape", "QuantizeLinear", "DequantizeLinear")
    readers = [node for node in value.consumers() if node.op_type != "Shape"]
    is_followed = len(readers) == 1 and readers[0].op_type in (*steps, "BatchNormalization")
    return value in paired or (is_followed and _reaches(readers[0].outputs[0], paired))


def _shown_nodes(layer: Layer) -> list[ir.Node]:
    """Return a layer's nodes, without those that only work out the shape for a Reshape."""
    nodes = layer.ours.own_nodes()
    flow = layer.ours.part.flow
    shown = {nodes[-1]}
    for node in reversed(nodes):
        if node in shown:
            read = node.inputs[:1] if node.op_type in ("Reshape", "Expand") else node.inputs
            shown.update(value.producer() for value in read if value is not None)
    return [node for node in nodes if node in shown or node.outputs[0] in flow.varying]


def _output_names(nodes: list[ir.Node], given_names: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(given_names[value.name] for node in nodes for value in node.outputs if value.name in given_names)
