"""See through a network that only judges a generator, such as a discriminator or the network of a perceptual loss."""

import numpy as np

from modelkiln.conversion.sources.tensorflow.graph.analysis.training import TrainingGraph
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import data_inputs, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import GATES


def judged_node(training: TrainingGraph, on_generated: str, on_real: str) -> str | None:
    """The generator's last node, if the two ends are the same layers applied to its result and to an input."""
    graph = training.graph
    pending, seen, found = [(on_generated, on_real)], set(), set()
    while pending:
        pair = pending.pop()
        if pair in seen or pair[0] == pair[1]:
            continue
        seen.add(pair)
        own, other = (graph.nodes[name] for name in pair)
        if own.name not in training.computed:
            continue
        operands = list(zip(data_inputs(own), data_inputs(other), strict=False))
        weights = (each for each in operands if node_name(each[0]) not in training.from_data)
        if own.op == other.op and (own.name not in training.layers or all(_are_the_same(graph, *w) for w in weights)):
            pending += [(node_name(first), node_name(second)) for first, second in operands]
        elif other.name in training.computed:
            return None
        else:
            found.add(own.name)
    return found.pop() if len(found) == 1 and on_generated not in found else None


def _are_the_same(graph: Graph, first: str, second: str) -> bool:
    one, other = (graph.origin(name, {"ReadVariableOp", *GATES}) for name in (first, second))
    values = [graph.constant(name) for name in (one, other)]
    return one == other or (values[0] is not None and values[1] is not None and np.array_equal(values[0], values[1]))
