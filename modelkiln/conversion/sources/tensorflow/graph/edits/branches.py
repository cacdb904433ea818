"""Fix placeholders at values, and fold away the branches that can then never run."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.graph.reading.inlining import inline_calls
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    control_inputs,
    data_inputs,
    edited,
    make_constant,
    make_node,
    node_name,
    port,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import GATES, IFS, SWITCHES

SELECTS = {"Select", "SelectV2"}
_SCALAR_LOGIC = {
    *("Const", "Cast", "Identity", "IdentityN", "Reshape", "Squeeze", "Add", "AddV2", "Mul", "RealDiv", "Sub"),
    *("Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual", "LogicalAnd", "LogicalNot", "LogicalOr"),
    *("Div", "Maximum", "Minimum", "Neg", "Pack", "Reciprocal", "StridedSlice", "Unpack"),
    *SELECTS,
}


def predicate_of(node: Node) -> str | None:
    """The tensor that chooses between a node's branches."""
    return data_inputs(node)[1] if node.op in SWITCHES else data_inputs(node)[0] if node.op in IFS | SELECTS else None


def evaluate(graph: Graph, tensor: str) -> Array | None:
    """The value of a tensor that is simple arithmetic on constants, or None."""
    needed: dict[str, Node] = {}
    pending = [graph.origin(tensor, GATES)]
    while pending:
        node = graph.producer(pending.pop())
        if node.op not in _SCALAR_LOGIC:
            return None
        if node.name not in needed:
            inputs = [graph.origin(name, GATES) for name in data_inputs(node)]
            needed[node.name] = edited(node, inputs) if node.input else node
            pending += inputs
    if len(needed) == 1:
        return graph.constant(graph.origin(tensor, GATES))
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        try:
            tf.graph_util.import_graph_def(Graph(needed, {}, graph.producer_version).to_proto(), name="")
            return np.asarray(session.run(graph.origin(tensor, GATES)))
        except (ValueError, tf.errors.OpError):  # A value that was tried for a switch does not suit it.
            return None


def with_values(graph: Graph, values: Mapping[str, Array]) -> Graph:
    """A copy in which the named nodes are constants, and no branch with a known outcome is left."""
    graph = graph.copy()
    for name, value in values.items():
        graph.put(make_constant(name, value))
    for node in graph:
        if node.op == "ReadVariableOp" and node_name(graph.origin(node.input[0])) in values:
            graph.put(make_node(node.name, "Identity", node.input, T=node.attr["dtype"].type))
    while _fold_once(graph):
        inline_calls(graph)
    return graph


def _fold_once(graph: Graph) -> bool:
    outcomes: dict[str, Array | None] = {}
    dead_tensors, replacements, changed = set(), {}, False
    for node in graph:
        if (predicate := predicate_of(node)) is None:
            continue
        origin = graph.origin(predicate, GATES)
        if origin not in outcomes:
            outcomes[origin] = evaluate(graph, origin)
        outcome = outcomes[origin]
        if outcome is None and node.op not in SELECTS:
            outcome = _short_circuit(graph, origin)
        if outcome is None or outcome.ndim:
            continue
        taken, inputs, controls = int(bool(outcome)), data_inputs(node), control_inputs(node)
        if node.op == "SelectV2" and [graph.constant(inputs[at]) is None for at in (2 - taken, 1 + taken)] == [
            False,
            True,
        ]:
            continue  # A constant that it broadcasts to the other side's shape.
        changed = True
        if node.op in IFS:
            graph.put(_call_of_branch(node, "then_branch" if taken else "else_branch"))
        elif node.op in SELECTS:
            graph.put(make_node(node.name, "Identity", [inputs[2 - taken], *controls], T=node.attr["T"].type))
        else:
            # A branch inside another keeps its tie to the outer one through the predicate.
            graph.put(
                make_node(
                    node.name, "Identity", [inputs[0], *controls, f"^{node_name(inputs[1])}"], T=node.attr["T"].type
                )
            )
            dead_tensors.add(f"{node.name}:{1 - taken}")
            replacements[f"{node.name}:1"] = node.name
    _remove_dead(graph, dead_tensors)
    graph.rewire(replacements)
    return changed


def _short_circuit(graph: Graph, predicate: str) -> Array | None:
    """The value of a scalar `and` or `or` that one known operand decides."""
    node = graph.producer(graph.origin(predicate, {"Squeeze", *GATES}))
    if node.op not in ("LogicalAnd", "LogicalOr"):
        return None
    deciding = np.array(node.op == "LogicalOr")
    operands = (evaluate(graph, name) for name in data_inputs(node))
    return deciding if any(value is not None and np.array_equal(value, deciding) for value in operands) else None


def _call_of_branch(node: Node, branch: str) -> Node:
    call = make_node(node.name, "StatefulPartitionedCall", node.input[1:])
    call.attr["f"].CopyFrom(node.attr[branch])
    return call


def _remove_dead(graph: Graph, dead_tensors: set[str]) -> None:
    """Remove dead nodes by TensorFlow's rule: one dead input kills a node, but a Merge needs all of them dead."""
    if not dead_tensors:
        return
    dead: set[str] = set()

    def is_dead(reference: str) -> bool:
        as_tensor = f"{node_name(reference)}:{port(reference)}"
        return node_name(reference) in dead or (not reference.startswith("^") and as_tensor in dead_tensors)

    for node in graph.ordered():
        if node.op != "Merge" or graph.is_loop_merge(node):
            dead.update([node.name] if any(map(is_dead, node.input)) else [])
            continue
        live = [name for name in data_inputs(node) if not is_dead(name)]
        if not live:
            dead.add(node.name)
        elif len(live) < len(data_inputs(node)):
            graph.put(_merge_of(node, live))
            dead_tensors.add(f"{node.name}:1")  # Which branch ran; only gradients ask.
    for name in dead:
        del graph.nodes[name]


def _merge_of(merge: Node, inputs: list[str]) -> Node:
    if len(inputs) == 1:
        return make_node(merge.name, "Identity", inputs, T=merge.attr["T"].type)
    narrowed = edited(merge, inputs)
    narrowed.attr["N"].i = len(inputs)
    return narrowed
