"""Refuse a model that carries state from one run to the next: freezing it would make it forget."""

from collections.abc import Collection

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.tensorflow.graph.analysis.normalisation import Normalisations
from modelkiln.conversion.sources.tensorflow.graph.analysis.training import gradient_nodes
from modelkiln.conversion.sources.tensorflow.graph.reading.refusals import stateful_model
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, data_inputs, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import (
    BATCH_NORMS,
    GATES,
    PASS_THROUGH,
    PLAIN_ASSIGNMENTS,
    VARIABLES,
    writes_variable,
)


def refuse_state(graph: Graph, outputs: Collection[str], inputs: Collection[str], averages: Collection[str]) -> None:
    """Raise if the outputs depend on state, which batch normalisation's moving `averages` are not.

    `graph` is whole, since the write is often run beside the outputs.
    """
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
            may_feed_back = node.op in PLAIN_ASSIGNMENTS and variable.name not in averages
            if is_run or (may_feed_back and _feeds_back(graph, node, variable.name, computing, inputs)):
                carried.append(variable.name)
    if carried:
        raise stateful_model(dict.fromkeys(carried))


def record_possible_state(
    graph: Graph, outputs: Collection[str], inputs: Collection[str], averages: Collection[str], context: Context
) -> None:
    """Warn of variables that a node beside the outputs fills from their inputs. It may be run with them or not."""
    stored = (name for node in graph if node.op in BATCH_NORMS for name in data_inputs(node)[3:])
    averages = {*averages, *(node_name(graph.origin(name, {"ReadVariableOp", *GATES})) for name in stored)}
    computing = graph.ancestors(outputs) - averages
    data = computing.intersection(inputs)
    writes = [node for node in graph if writes_variable(node.op)]
    from_data = graph.descendants(data, by_value=True)
    targets = {node.name: node_name(graph.origin(node.input[0], GATES)) for node in writes if node.name in from_data}
    if not computing.intersection(targets.values()):
        return
    statistics = (node.name for node in Normalisations(graph, data).statistics_of_the_batch())
    learned = graph.descendants([*statistics, *gradient_nodes(graph)])
    names = sorted({variable for write, variable in targets.items() if variable in computing and write not in learned})
    if not names:
        return
    if context.options.inference_mode is False:
        raise stateful_model(names)
    summary = f"Froze {listed(names)} as saved. The graph can update it from its inputs, and the result never does."
    if context.options.inference_mode:
        context.findings.record(Edit.asked("inference_mode", summary, "inference_mode", names))
        return
    summary += " If only training does that, set `inference_mode` to true; if not, the model keeps state."
    context.findings.record(Edit.assumed("inference_mode", summary, "The outputs do not run that update.", names))


def _feeds_back(graph: Graph, write: Node, variable: str, computing: set[str], inputs: Collection[str]) -> bool:
    """Whether the value written is one that the outputs' own computation made from the variable and an input."""
    value = graph.producer(graph.origin(write.input[1], PASS_THROUGH))
    if value.op == "Exit":  # A loop's last state, which the outputs themselves may not need.
        value = graph.producer(value.input[0])
    elif value.op == "Pack":
        value = graph.producer(graph.origin(data_inputs(value)[0], {"Exit", "Pack"}))
    above = graph.ancestors([value.name])
    return value.name in computing and variable in above and not above.isdisjoint(map(node_name, inputs))
