"""Remove dropout from the graph that is exported."""

from collections.abc import Iterable

from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import make_node
from modelkiln.conversion.sources.tensorflow.graph.structure.training_nodes import Dropout


def bypass_dropouts(graph: Graph, dropouts: Iterable[Dropout]) -> None:
    for dropout in dropouts:
        graph.put(make_node(dropout.node, "Identity", [dropout.source], T=graph.nodes[dropout.node].attr["T"].type))
