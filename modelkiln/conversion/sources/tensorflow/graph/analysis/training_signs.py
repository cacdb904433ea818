"""Count what a graph does only in training, to compare the two values of a flag."""

from collections.abc import Collection
from dataclasses import dataclass, field

from modelkiln.conversion.sources.tensorflow.graph.analysis.dropout import find_dropouts, is_off
from modelkiln.conversion.sources.tensorflow.graph.analysis.normalisation import Normalisations
from modelkiln.conversion.sources.tensorflow.graph.structure.bodies import with_bodies
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import data_inputs, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import (
    BATCH_NORMS,
    GATES,
    LAYERS,
    LOOKUPS,
    PLACEHOLDERS,
    RANDOM,
    VARIABLES,
    writes_variable,
)

_ACTIVATIONS = {"Elu", "LeakyRelu", "Relu", "Relu6", "Selu", "Sigmoid", "Softmax", "Softplus", "Tanh"}


@dataclass
class TrainingSigns:
    """The numbers of nodes of each kind that a graph's outputs need."""

    dropouts: int = 0
    batch_statistics: int = 0
    stored_statistics: int = 0
    updates: int = 0
    random: int = 0
    layers: set[str] = field(default_factory=set)  # The nodes that hold its weights, and its kinds of activation.

    def proof_of_training(self, other: "TrainingSigns") -> str | None:
        """What only training does, if this graph has more of it than the other."""
        if self.dropouts > other.dropouts:
            return "dropout"
        has_moving_ones = self.stored_statistics < other.stored_statistics or self.updates > other.updates
        return "batch statistics" if self.batch_statistics > other.batch_statistics and has_moving_ones else None

    def hint_of_training(self, other: "TrainingSigns") -> str | None:
        """What training often does, but so may a sampler or a model with state."""
        if self.random > other.random:
            return "random numbers"
        return "writes to variables" if self.updates > other.updates else None


def training_signs(graph: Graph, outputs: Collection[str]) -> TrainingSigns | None:
    """The signs in what the outputs need, or None if the graph never computes them."""
    if not all(node_name(output) in graph.nodes for output in outputs):
        return None
    graph = graph.pruned(outputs)
    signs = TrainingSigns(layers=_weights_of_layers(graph) | ({node.op for node in graph.all_nodes()} & _ACTIVATIONS))
    for part in with_bodies(graph):
        norms = Normalisations(part, [node.name for node in part if node.op in PLACEHOLDERS])
        dropouts = find_dropouts(part)
        active = [dropout for dropout in dropouts if not is_off(part, dropout)]
        signs.dropouts += sum(dropout.is_scaled for dropout in active)
        signs.batch_statistics += len(norms.over_the_batch())
        signs.stored_statistics += norms.count_stored()
        signs.updates += sum(writes_variable(node.op) for node in part)
        signs.random += sum(node.op in RANDOM for node in part) - (len(dropouts) - len(active))
    return signs


def _weights_of_layers(graph: Graph) -> set[str]:
    layers = (node for node in graph if node.op in (LAYERS | LOOKUPS) - BATCH_NORMS)
    operands = (graph.origin(name, {"ReadVariableOp", *GATES}) for node in layers for name in data_inputs(node))
    sources = map(graph.producer, operands)
    return {
        node.name
        for node in sources
        if node.op in VARIABLES or (node.op == "Const" and len(node.attr["value"].tensor.tensor_shape.dim) > 1)
    }
