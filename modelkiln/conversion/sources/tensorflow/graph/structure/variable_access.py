"""Add reads of a graph's variables and writes to them, and delay updates or take them away."""

from collections.abc import Collection

from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    data_inputs,
    edited,
    make_node,
    node_name,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import GATES, writes_variable

_READS = {"ReadVariableOp", *GATES}


def add_read(graph: Graph, variable: str) -> str:
    """The name of a node that gives the variable's value."""
    node = graph.nodes[variable]
    if node.op != "VarHandleOp":
        return variable
    read = make_node(f"{variable}/read_for_inference", "ReadVariableOp", [variable], dtype=node.attr["dtype"].type)
    graph.put(read)
    return str(read.name)


def make_assignment(name: str, variable: Node, value: str) -> Node:
    dtype = variable.attr["dtype"].type
    if variable.op == "VarHandleOp":
        return make_node(name, "AssignVariableOp", [variable.name, value], dtype=dtype)
    assignment = make_node(name, "Assign", [variable.name, value], T=dtype)
    assignment.attr["validate_shape"].b = False  # Old graphs do not state a variable's shape.
    return assignment


def delay_updates(graph: Graph, writes: Collection[str], outputs: Collection[str]) -> None:
    """Make these writes wait for the outputs and for each other's new values, so that all of those see the old ones."""
    values = [name for write in writes for name in data_inputs(graph.nodes[write])[1:]]
    first = [name for name in (*outputs, *values) if graph.ancestors([name], control=True).isdisjoint(writes)]
    for node in (graph.nodes[write] for write in writes):
        graph.put(edited(node, [*node.input, *dict.fromkeys(f"^{node_name(name)}" for name in first)]))


def drop_updates(graph: Graph, variables: Collection[str]) -> None:
    """Stop the outputs from waiting for writes to these variables, which would move them on every run."""
    writes = [
        node.name
        for node in graph
        if writes_variable(node.op) and node_name(graph.origin(node.input[0], _READS)) in variables
    ]
    updates = {f"^{name}" for name in graph.descendants(writes)}
    for node in graph:
        if updates.intersection(node.input):
            graph.put(edited(node, [reference for reference in node.input if reference not in updates]))
