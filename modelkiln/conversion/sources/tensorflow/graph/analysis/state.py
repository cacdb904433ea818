"""Decide which writes to variables belong to a call, of those that the outputs do not run themselves.

TensorFlow 1 programs often fetch such an update beside the outputs, and the graph does not record that.
"""

from collections.abc import Collection, Mapping

from modelkiln.contract.edits import Edit
from modelkiln.contract.errors import listed
from modelkiln.conversion.sources.interface import Context
from modelkiln.conversion.sources.tensorflow.graph.analysis.endpoints import Endpoints
from modelkiln.conversion.sources.tensorflow.graph.analysis.normalisation import Normalisations
from modelkiln.conversion.sources.tensorflow.graph.analysis.training import gradient_nodes
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, control_inputs, data_inputs, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import (
    BATCH_NORMS,
    GATES,
    PASS_THROUGH,
    PLACEHOLDERS,
    PLAIN_ASSIGNMENTS,
    VARIABLES,
    writes_variable,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.training_nodes import Updates
from modelkiln.conversion.sources.tensorflow.graph.structure.variable_uses import writers


def choose_updates(graph: Graph, endpoints: Endpoints, averages: Collection[str], context: Context) -> Updates:
    """The writes to run with the outputs. Batch normalisation's moving `averages` are never among their targets.

    `graph` is whole, since those writes lie beside the outputs.
    """
    outputs = list(endpoints.outputs.values())
    declared = [tensor for tensor in endpoints.declared_outputs if node_name(tensor) in graph.nodes]
    running = graph.ancestors(outputs, control=True)
    written = writers(graph.pruned([*outputs, *declared]))
    writes = _bearing_on(graph, outputs, [(node, name) for name, nodes in written.items() for node in nodes])
    # The caller's `outputs` may end the model before a write that its signature runs.
    cut_off = [node for node in writes if node not in running]
    beside = _beside(graph, endpoints, [*outputs, *writes], averages, context)
    return Updates(cut_off, beside)


def _bearing_on(graph: Graph, ends: Collection[str], targets: Collection[tuple[str, str]]) -> list[str]:
    """Of these pairs of a write and its variable, the writes that the ends depend on, if only through another."""
    found: list[str] = []
    while True:
        computing = graph.ancestors([*ends, *found])
        if not (more := {node for node, variable in targets if variable in computing}.difference(found)):
            return found
        found += sorted(more)


def _beside(
    graph: Graph, endpoints: Endpoints, ends: Collection[str], averages: Collection[str], context: Context
) -> list[str]:
    """The writes that nothing runs, and that are taken to follow each call. Records what becomes of the others."""
    targets = _possible_updates(graph, ends, endpoints.input_names, averages)
    if not targets:
        return []
    names, mode, record = sorted(set(targets.values())), context.options.inference_mode, context.findings.record
    computing = graph.ancestors(ends)
    # A signature is served without them, whatever they compute.
    is_recurrent = not endpoints.is_declared and any(
        _feeds_back(graph, graph.nodes[write], variable, computing, endpoints.input_names)
        for write, variable in targets.items()
    )
    if mode is False or is_recurrent:
        summary = f"Took {listed(names)} as state: each call ends with {listed(targets)}, which no output runs."
        if mode is False:
            record(Edit.asked("state", summary, "inference_mode", names).on_both_sides())
        else:
            summary += " If your program does not run that update, feed the initial state at every call."
            evidence = "It stores a value that the model computes from the variable and an input."
            record(Edit.assumed("state", summary, evidence, names).on_both_sides())
        return list(targets)
    summary = f"Froze {listed(names)} as saved. The graph can update it, and the result never does."
    if mode:
        record(Edit.asked("inference_mode", summary, "inference_mode", names))
        return []
    summary += " If only training does that, set `inference_mode` to true; if the model keeps state, set it to false."
    record(Edit.assumed("inference_mode", summary, "The outputs do not run that update.", names))
    return []


def _possible_updates(
    graph: Graph, ends: Collection[str], inputs: Collection[str], averages: Collection[str]
) -> dict[str, str]:
    """The writes beside the ends that fill their variables from the inputs or count, with the variable of each."""
    stored = (name for node in graph if node.op in BATCH_NORMS for name in data_inputs(node)[3:])
    averages = {*averages, *(node_name(graph.origin(name, {"ReadVariableOp", *GATES})) for name in stored)}
    running = graph.ancestors(ends, control=True)
    writes = (node for node in graph if writes_variable(node.op) and node.name not in running)
    targets = {node.name: node_name(graph.origin(node.input[0], GATES)) for node in writes}
    targets = {write: variable for write, variable in targets.items() if variable not in averages}
    computing = graph.ancestors(ends)
    data = computing.intersection(inputs)
    from_data = graph.descendants(data, by_value=True)
    counting = {write for write, name in targets.items() if name in computing and _counts(graph, write, name)}
    if from_data.isdisjoint(targets) and not counting:
        return {}
    statistics = (node.name for node in Normalisations(graph, data).statistics_of_the_batch())
    # Training adds inputs to a loop that the outputs use too, and those do not make its results learned.
    learned = graph.descendants([*statistics, *set(gradient_nodes(graph)) - computing])
    learned -= {
        write for write, name in targets.items() if _feeds_back(graph, graph.nodes[write], name, computing, data)
    }
    targets = {write: variable for write, variable in targets.items() if write not in learned}

    def bearing(writes: Collection[str]) -> list[str]:
        return _bearing_on(graph, ends, [pair for pair in targets.items() if pair[0] in writes])

    filling = (from_data | counting).intersection(targets)
    chosen = bearing(filling | _moving_on(graph, filling, targets))
    return {write: targets[write] for write in bearing(_with_their_groups(graph, chosen, targets, running))}


def _counts(graph: Graph, write: str, variable: str) -> bool:
    """Whether a write advances its variable by itself, as for a position. An optimiser's count waits for others."""
    node = graph.nodes[write]
    above = graph.ancestors([*data_inputs(node)[1:], *control_inputs(node)], control=True)
    sources = {name for name in above if graph.nodes[name].op in VARIABLES | PLACEHOLDERS}
    return sources == {variable} or (not sources and node.op not in PLAIN_ASSIGNMENTS)


def _with_their_groups(graph: Graph, writes: list[str], others: Collection[str], running: set[str]) -> set[str]:
    """These writes, and the others that one node runs with them and with nothing else, such as a count of steps."""
    groups = (set(map(node_name, control_inputs(node))) - running for node in graph)
    return set(writes).union(*(group for group in groups if not group.isdisjoint(writes) and group.issubset(others)))


def _moving_on(graph: Graph, writes: Collection[str], targets: Mapping[str, str]) -> set[str]:
    """The writes that fill another variable from one that these fill, as in a delay line."""
    filled = {targets[write] for write in writes}
    derived = graph.descendants(filled, by_value=True)
    return {write for write, variable in targets.items() if write in derived and variable not in filled}


def _feeds_back(graph: Graph, write: Node, variable: str, computing: set[str], inputs: Collection[str]) -> bool:
    """Whether the value written is one that the outputs' own computation made from the variable and an input."""
    if write.op not in PLAIN_ASSIGNMENTS:
        return False
    value = graph.producer(graph.origin(write.input[1], PASS_THROUGH))
    if value.op == "Exit":  # A loop's last state, which the outputs themselves may not need.
        value = graph.producer(value.input[0])
    elif value.op == "Pack":
        value = graph.producer(graph.origin(data_inputs(value)[0], {"Exit", "Pack"}))
    above = graph.ancestors([value.name])
    return value.name in computing and variable in above and not above.isdisjoint(map(node_name, inputs))
