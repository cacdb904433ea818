"""Run a graph with its function calls as they were saved, to prove the inlining that both sides share."""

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
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, edited, make_constant, node_name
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
class UninlinedGraph:
    """The upload in a session, run by the names that its outputs have in the prepared graph."""

    restored: RestoredGraph
    names: Mapping[str, str]

    def run(self, tensors: Sequence[str], feed: Mapping[str, Array]) -> list[Array]:
        return self.restored.run([self.names[tensor] for tensor in tensors], feed)


def with_its_calls(
    upload: Upload,
    prepared: Graph,
    inputs: Collection[str],
    outputs: Collection[str],
    settings: InferenceSettings,
    files: GraphFiles,
    seconds: float,
) -> UninlinedGraph | None:
    """The upload's runner; or None if it calls no function, is cut inside one, or cannot run on a CPU as it is."""
    own, ends = upload.graph.nodes, [upload.names[tensor] for tensor in outputs]
    if any(upload.names[f"{name}:0"] != f"{name}:0" or name not in own for name in inputs):
        return None
    if not own.keys() >= set(map(node_name, ends)):
        return None
    # Of the prepared graph, only the placeholders and the nodes that fill tables are used.
    ways_in = {node.name: node for node in prepared if node.op in PLACEHOLDERS}
    graph = replace(upload.graph, nodes=prepared.nodes | own | ways_in)
    running = graph.pruned(ends)
    nodes = running.all_nodes()
    if not any(node.op in CALLS or node.op in graph.functions for node in nodes) or any(map(is_channels_first, nodes)):
        return None
    if not own.keys() >= prepared.ancestors(outputs).intersection(settings.values):
        return None
    saver = _own_saver(graph, running, upload.restore_op, files.weights)
    try:
        return UninlinedGraph(RestoredGraph(graph, inputs, ends, settings, files, seconds, saver), upload.names)
    except (RunError, ModelkilnError) as error:
        _log.info("The graph cannot be run with its calls: %s", error)
        return None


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
