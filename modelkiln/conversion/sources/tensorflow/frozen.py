"""An inference graph with its weights inside, which is what gets exported."""

from dataclasses import dataclass, field

from modelkiln.conversion.sources.tensorflow.graph.tables import Table, embed_tables
from modelkiln.conversion.sources.tensorflow.graph.view import Graph


@dataclass(frozen=True)
class Frozen:
    graph: Graph
    inputs: dict[str, str]  # Placeholders, by the name that the result gives them.
    outputs: dict[str, str]  # Tensors, likewise.
    tables: dict[str, Table] = field(default_factory=dict)  # By node.

    def standalone(self) -> Graph:
        """The graph with its tables' content, so that it runs by itself."""
        graph = self.graph.copy()
        embed_tables(graph, self.tables)
        return graph
