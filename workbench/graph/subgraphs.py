"""Lets a rewrite treat the nodes inside If, Loop and Scan like any others.

Such a node holds graphs of its own. They can read every value of the graphs around them, but nothing outside can read
theirs. So all weights are kept in the main graph, where each is stored once however many branches read it.
"""

import onnx_ir as ir
from onnx_ir.passes import common

MAIN = "workbench.main_graph"


def main_graph(graph: ir.Graph) -> ir.Graph:
    """Return the outermost graph, once `link` has been called on its model."""
    return graph.meta.get(MAIN, graph)


def is_nested(node: ir.Node) -> bool:
    return node.graph is not main_graph(node.graph)


def link(model: ir.Model) -> None:
    """Move every subgraph's weights to the main graph, and tell each subgraph of that graph and of its opsets."""
    common.LiftSubgraphInitializersToMainGraphPass()(model)
    for graph in model.graph.subgraphs():
        graph.meta[MAIN] = model.graph
        graph.opset_imports.update(model.opset_imports)
    name_apart(model.graph)


def name_apart(main: ir.Graph) -> None:
    """Rename each subgraph's values whose names are in use elsewhere, since the runtime finds values by name."""
    taken = {value.name for value in _values(main)}
    for graph in main.subgraphs():
        for value in _values(graph):
            while value.name and value.name in taken:
                value.name += "_"
            taken.add(value.name)


def _values(graph: ir.Graph) -> list[ir.Value]:
    computed = [value for node in graph for value in node.outputs]
    return list(dict.fromkeys([*graph.inputs, *graph.initializers.values(), *computed]))


def hoist_shared_nodes(main: ir.Graph) -> None:
    """Move each node outwards until all its readers can see it.

    A rewrite converts a weight or an input once, beside its first reader, and the next may be in another branch.
    """
    holders = {graph: node for node in main.all_nodes() for graph in _graphs_of(node)}

    def lies_within(inner: ir.Graph, outer: ir.Graph) -> bool:
        return inner is outer or (inner in holders and lies_within(holders[inner].graph, outer))

    def hoist(node: ir.Node) -> None:
        readers = [reader for reader in node.successors() if reader.graph is not None]
        while not all(lies_within(reader.graph, node.graph) for reader in readers):
            holder = holders[node.graph]
            node.graph.remove(node)
            holder.graph.insert_before(holder, node)
            for earlier in node.predecessors():
                hoist(earlier)

    for node in [node for graph in holders for node in graph]:
        hoist(node)


def _graphs_of(node: ir.Node) -> list[ir.Graph]:
    return [x.as_graph() for x in node.attributes.values() if x.type == ir.AttributeType.GRAPH]


def take_branch(choice: ir.Node, name: str) -> None:
    """Put one branch of an If node, "then_branch" or "else_branch", in the node's place."""
    graph = choice.graph
    branch = choice.attributes[name].as_graph()
    results = list(branch.outputs)
    branch.outputs.clear()
    nodes = list(branch)
    branch.remove(nodes)
    graph.insert_before(choice, nodes)
    for old, result in zip(choice.outputs, results, strict=True):
        if result.is_initializer() and result.graph is branch:  # `link` leaves a constant result where it is
            graph.register_initializer(branch.initializers.pop(result.name))
        new = ir.Value(name=old.name, type=old.type, shape=old.shape)
        graph.insert_before(choice, ir.node("Identity", [result], outputs=[new]))
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    for other_branch in _graphs_of(choice):
        for node in other_branch.all_nodes():
            node.resize_inputs(0)  # so that it no longer counts as a reader of the weights
    graph.remove(choice, safe=True)
