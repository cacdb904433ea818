"""Refuse a model that carries state from one run to the next: freezing it would make it forget."""

from collections.abc import Collection

from modelkiln.conversion.sources.tensorflow.graph.reading.refusals import stateful_model
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, data_inputs, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import (
    GATES,
    PASS_THROUGH,
    PLAIN_ASSIGNMENTS,
    VARIABLES,
    writes_variable,
)


def refuse_state(graph: Graph, outputs: Collection[str], inputs: Collection[str]) -> None:
    """Raise if the outputs depend on state. `graph` is whole, since the write is often run beside the outputs."""
    computing, running = graph.ancestors(outputs), graph.ancestors(outputs, control=True)
    carried = []
    for node in graph:
        if node.name in running and any(writes_variable(inner.op) for inner in graph.within(node)[1:]):
            carried.append(f"what {node.name} writes")
        if not writes_variable(node.op):
            continue
        variable = graph.producer(graph.origin(node.input[0], GATES))
        if variable.op in VARIABLES and variable.name in computing:
            is_run = node.name in running
            if is_run or (node.op in PLAIN_ASSIGNMENTS and _feeds_back(graph, node, variable.name, computing, inputs)):
                carried.append(variable.name)
    if carried:
        raise stateful_model(dict.fromkeys(carried))


def _feeds_back(graph: Graph, write: Node, variable: str, computing: set[str], inputs: Collection[str]) -> bool:
    """Whether the value written is one that the outputs' own computation made from the variable and an input."""
    value = graph.producer(graph.origin(write.input[1], PASS_THROUGH))
    if value.op == "Exit":  # A loop's last state, which the outputs themselves may not need.
        value = graph.producer(value.input[0])
    elif value.op == "Pack":
        value = graph.producer(graph.origin(data_inputs(value)[0], {"Exit", "Pack"}))
    above = graph.ancestors([value.name])
    return value.name in computing and variable in above and not above.isdisjoint(map(node_name, inputs))
