"""Look at a function's body as a graph."""

from collections.abc import Iterator
from typing import Any

from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    edited,
    make_placeholder,
    node_name,
    output_offsets,
    port,
)


def with_bodies(graph: Graph) -> Iterator[Graph]:
    """The graph, then each branch and loop body that it reaches, with placeholders for their arguments."""
    yield graph
    yield from (_as_graph(graph, graph.functions[name]) for name in graph.reached(graph))


def _as_graph(graph: Graph, function: Any) -> Graph:
    body = {node.name: node for node in function.node_def}

    def respelled(reference: str) -> str:
        name = node_name(reference)
        if reference.count(":") < 2 or name not in body:
            return reference
        return f"{name}:{output_offsets(body[name], graph.functions).get(reference.split(':')[1], 0) + port(reference)}"

    nodes = {each.name: make_placeholder(each.name, each.type, None) for each in function.signature.input_arg}
    nodes |= {
        name: edited(node, list(map(respelled, node.input))) if node.input else node for name, node in body.items()
    }
    return Graph(nodes, graph.functions, graph.producer_version)
