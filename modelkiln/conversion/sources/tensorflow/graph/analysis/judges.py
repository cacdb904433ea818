"""See through a network that only judges a generator, such as a discriminator or the network of a perceptual loss."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from modelkiln.conversion.sources.tensorflow.graph.analysis.author_names import named_by_author
from modelkiln.conversion.sources.tensorflow.graph.analysis.training import TrainingGraph
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, reach
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, data_inputs, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import DIVISIONS, GATES, LAYERS, MOVES, VARIABLES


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


def possibly_judged(training: TrainingGraph, outputs: Collection[str]) -> set[str]:
    """The nodes that cast doubt on these outputs, since the result may lie before their last network."""
    unnamed = (name for name in outputs if not named_by_author(training.graph.nodes[name]))
    return {name for name in unnamed if _is_an_objective(training, name)} | _in_place_of_an_input(training, outputs)


def _is_an_objective(training: TrainingGraph, name: str) -> bool:
    """Whether training raises or lowers a node's own mean, as it does a critic's score."""
    signs = reach([name], lambda at: (user.name for user in training.users(at) if user.op in ("Neg", *MOVES)))
    means = {user.name for at in signs for user in training.users(at) if user.op in ("Mean", "Sum")}
    # A sum in a quotient is a part of a measure of overlap, such as the Dice loss.
    means = {each for each in means & training.collapsed if DIVISIONS.isdisjoint(u.op for u in _after(training, each))}
    return any(f"/{mean}_grad/" in node for mean in means for node in training.gradients)


def _after(training: TrainingGraph, name: str) -> list[Node]:
    return [training.graph.nodes[each] for each in training.downstream([name])]


def _in_place_of_an_input(training: TrainingGraph, outputs: Collection[str]) -> set[str]:
    """What the outputs compute and pass to a layer which elsewhere is a network's first."""
    graph, needed = training.graph, training.graph.ancestors(outputs)
    uses = defaultdict(list)
    for layer in (graph.nodes[name] for name in training.layers if graph.nodes[name].op in LAYERS):
        data, weight = data_inputs(layer)[0], graph.origin(data_inputs(layer)[-1], {"ReadVariableOp", *GATES})
        if graph.producer(weight).op in VARIABLES:
            uses[weight].append((layer.name, node_name(data)))
    found: set[str] = set()
    for layers in uses.values():
        firsts = {layer for layer, data in layers if data not in training.computed}
        if firsts and firsts.isdisjoint(needed):
            found.update(data for layer, data in layers if layer in needed)
    return found & graph.top_level()


def _are_the_same(graph: Graph, first: str, second: str) -> bool:
    one, other = (graph.origin(name, {"ReadVariableOp", *GATES}) for name in (first, second))
    values = [graph.constant(name) for name in (one, other)]
    return one == other or (values[0] is not None and values[1] is not None and np.array_equal(values[0], values[1]))
