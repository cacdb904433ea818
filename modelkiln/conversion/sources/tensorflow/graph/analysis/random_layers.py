"""Refuse a graph whose random layers are switched on. Their seeds are variables, and would pass for state."""

from collections.abc import Collection

import tensorflow as tf

from modelkiln.conversion.sources.tensorflow.graph.reading.refusals import random_layers
from modelkiln.conversion.sources.tensorflow.graph.structure.cuts import Cut, cuts_around
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, reach
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import GATES, GENERATORS, PLAIN_ASSIGNMENTS

_DRAWS = ("StatelessRandom", "StatelessTruncatedNormal", "StatelessMultinomial", "StatelessShuffle")


def refuse_random_layers(graph: Graph, outputs: Collection[str], inputs: Collection[str]) -> None:
    """Raise if the outputs need random numbers from a seed that each run moves on."""
    running, computing = graph.ancestors(outputs, control=True), graph.ancestors(outputs)
    movers = [node for node in graph if node.name in running and any(map(_moves_a_seed, graph.within(node)))]
    if not movers:
        return
    seeds = {node.name for node in movers} | {_variable_of(graph, node) for node in movers}
    seeded = graph.descendants(seeds) & computing
    draws = [node for node in graph.ordered() if node.name in seeded and any(map(_draws, graph.within(node)))]
    if not draws:
        return
    names = [node.name for node in draws]
    raise random_layers(names, _cuts_after(graph.pruned(outputs), names, computing.intersection(inputs), outputs))


def _moves_a_seed(node: Node) -> bool:
    is_integer = node.op in PLAIN_ASSIGNMENTS and "dtype" in node.attr and tf.DType(node.attr["dtype"].type).is_integer
    return is_integer or node.op in GENERATORS


def _draws(node: Node) -> bool:
    return node.op.startswith(_DRAWS) or node.op in GENERATORS


def _variable_of(graph: Graph, mover: Node) -> str:
    return node_name(graph.origin(mover.input[0], GATES)) if _moves_a_seed(mover) else str(mover.name)


def _cuts_after(graph: Graph, draws: list[str], inputs: Collection[str], outputs: Collection[str]) -> list[Cut]:
    """The cut that leaves the random layers out, if they all come before the network."""
    from_inputs, consumers = graph.descendants(inputs, by_value=True), graph.consumers()
    noise = reach(draws, lambda name: (user.name for user in consumers[name] if name not in from_inputs))
    return [cut for cut in cuts_around(graph, noise & from_inputs, inputs, outputs) if "outputs" not in cut]
