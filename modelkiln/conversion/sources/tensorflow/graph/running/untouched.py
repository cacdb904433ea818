"""Run a graph with its calls and wiring as they were saved, to prove the inlining and cuts that both sides share."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from modelkiln.contract.errors import ModelkilnError
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.graph.reading.files import GraphFiles
from modelkiln.conversion.sources.tensorflow.graph.reading.variables import Weights
from modelkiln.conversion.sources.tensorflow.graph.running.channels_last import is_channels_first
from modelkiln.conversion.sources.tensorflow.graph.running.original import RestoredGraph
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    data_inputs,
    edited,
    make_constant,
    make_node,
    node_name,
    output_types,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import CALLS, PLACEHOLDERS, VARIABLES
from modelkiln.conversion.sources.tensorflow.graph.structure.training_nodes import InferenceSettings

_RESTORING = {"AssignVariableOp", "Const", "Identity", "NoOp", "RestoreV2"}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Upload:
    """A graph as its file has it."""

    graph: Graph
    restore_op: str
    names: Mapping[str, str]  # Its own name for each of the prepared graph's inputs and outputs.


@dataclass(frozen=True)
class UploadedGraph:
    """The upload in a session, run by the names that its outputs have in the prepared graph."""

    restored: RestoredGraph
    names: Mapping[str, str]

    def reset(self) -> None:
        self.restored.reset()

    def run(self, tensors: Sequence[str], feed: Mapping[str, Array]) -> list[Array]:
        return self.restored.run([self.names[tensor] for tensor in tensors], feed)


def as_uploaded(
    upload: Upload,
    prepared: Graph,
    inputs: Collection[str],
    outputs: Collection[str],
    settings: InferenceSettings,
    files: GraphFiles,
    seconds: float,
) -> UploadedGraph | None:
    """The upload's runner; or None if the prepared graph is no different, or the upload cannot run as it is."""
    own, ends = upload.graph.nodes, [upload.names[tensor] for tensor in outputs]
    ways_in = {node.name: node for node in prepared if node.op in PLACEHOLDERS}
    stand_ins = {upload.names[f"{name}:0"]: name for name in ways_in if f"{name}:0" in upload.names}
    if not own.keys() >= set(map(node_name, [*ends, *stand_ins])):
        return None  # It is cut inside a function.
    # Of the prepared graph, only the placeholders and the nodes that fill tables are used.
    graph = replace(upload.graph, nodes=prepared.nodes | own | ways_in)
    rewired = {node_name(tensor) for tensor, name in stand_ins.items() if name != node_name(tensor)}
    if not all(_feed_results(graph, name, stand_ins, ends) for name in rewired):
        return None
    running = graph.pruned(ends)
    nodes = running.all_nodes()
    has_calls = any(node.op in CALLS or node.op in graph.functions for node in nodes)
    if not (has_calls or rewired & running.nodes.keys()) or any(map(is_channels_first, nodes)):
        return None
    fixed = prepared.ancestors(outputs).intersection(settings.values)
    if not own.keys() >= {*fixed, *settings.updates.nodes, *settings.initialisers.values()}:
        return None
    saver = _own_saver(graph, running, upload.restore_op, files.weights)
    try:
        return UploadedGraph(RestoredGraph(graph, inputs, ends, settings, files, seconds, saver), upload.names)
    except (RunError, ModelkilnError) as error:
        _log.info("The graph cannot be run as it was uploaded: %s", error)
        return None


def _feed_results(graph: Graph, name: str, stand_ins: Mapping[str, str], ends: Collection[str]) -> bool:
    """Make a node with several results hand on placeholders. Returns False if it has to compute one of them."""
    types = output_types(graph.nodes[name])
    results = [f"{name}:{number}" for number in range(len(types))]
    graph.put(make_node(name, "NoOp"))
    live = graph.pruned(ends)
    used = {*ends, *(tensor for node in live for tensor in data_inputs(node))}.intersection(results)
    if not used:
        return True
    if not used <= stand_ins.keys():
        return False
    # An unused result repeats a used one, so that nothing more has to be fed.
    sources = [stand_ins[tensor if tensor in used else min(used)] for tensor in results]
    graph.put(node := make_node(name, "IdentityN", sources))
    node.attr["T"].list.type.extend(graph.nodes[source].attr["dtype"].type for source in sources)
    return True


def _own_saver(graph: Graph, running: Graph, restore_op: str, weights: Weights) -> Node | None:
    """The saver's call, pointed at the uploaded checkpoint. None unless reading that is all that it does."""
    call = graph.nodes.get(node_name(restore_op))
    variables = {node.name for node in running if node.op in VARIABLES}
    if call is None or call.op not in CALLS or not weights.is_as_saved or not variables:
        return None
    function = graph.functions.get(call.attr["f"].func.name)
    if function is None or not function.signature.input_arg or not variables <= set(map(node_name, call.input)):
        return None
    path, body = function.signature.input_arg[0].name, function.node_def
    if any(node.op not in _RESTORING or (node.op == "RestoreV2" and node.input[0] != path) for node in body):
        return None
    saved = [name for name in map(node_name, call.input[1:]) if graph.nodes[name].op in VARIABLES]
    if not all(weights.has(weights.location(name).key) for name in saved):
        return None
    graph.put(
        prefix := make_constant(graph.unused_name("uploaded_checkpoint"), np.array(weights.prefix.encode(), object))
    )
    graph.put(edited(call, [prefix.name, *call.input[1:]]))
    return graph.nodes[call.name]
