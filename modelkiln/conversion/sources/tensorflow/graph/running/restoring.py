"""Fill the reference's variables with the graph's own saver."""

from collections.abc import Collection

import numpy as np

from modelkiln.conversion.sources.tensorflow.graph.reading.variables import Location, Weights
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    data_inputs,
    edited,
    make_constant,
    make_node,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.variable_access import make_assignment


def add_restorers(graph: Graph, variables: Collection[str], weights: Weights) -> list[Node]:
    """Add and return assignments that read the uploaded checkpoint, whatever path the graph holds."""
    prefix = make_constant(graph.unused_name("uploaded_checkpoint"), np.array(weights.prefix.encode(), object))
    graph.put(prefix)
    assignments = []
    for name in variables:
        location = weights.location(name)
        assignment = _from_own_saver(graph, name, location, weights, prefix.name) or _by_key(
            graph, name, location, prefix.name
        )
        graph.put(assignment)
        assignments.append(assignment)
    return assignments


def _from_own_saver(graph: Graph, variable: str, location: Location, weights: Weights, prefix: str) -> Node | None:
    if location.restorer not in graph.nodes:
        return None
    assignment = graph.nodes[location.restorer]
    value = graph.origin(assignment.input[1])
    restore = graph.producer(value)
    names = [graph.origin(name) for name in data_inputs(restore)[1:]]
    keys = graph.constant(names[0])
    # One node may read every variable at once, and then fails if the optimiser's were stripped from the file.
    if keys is None or not all(weights.has(key.decode()) for key in keys.flat):
        return None
    graph.put(edited(restore, [prefix, *names]))
    return edited(assignment, [variable, value])


def _by_key(graph: Graph, variable: str, location: Location, prefix: str) -> Node:
    """What a new `Saver` would build for this variable."""
    node, scope = graph.nodes[variable], f"{variable}/uploaded"
    dtype = node.attr["dtype"].type
    key = make_constant(f"{scope}/key", np.array([location.key.encode()], object))
    part = make_constant(f"{scope}/part", np.array([location.part.encode()], object))
    restore = make_node(f"{scope}/restore", "RestoreV2", [prefix, key.name, part.name])
    restore.attr["dtypes"].list.type.append(dtype)
    for added in (key, part, restore):
        graph.put(added)
    return make_assignment(f"{scope}/assign", node, restore.name)
