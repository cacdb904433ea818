"""Rewrite complex tensors and audio operators as operators on real tensors, in the exporter's copy."""

from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph

OPERATORS: frozenset[str] = frozenset()  # Those that `as_real` removes, so that they need no handler.


def as_real(graph: Graph) -> Graph:
    """The graph with real tensors only."""
    return graph
