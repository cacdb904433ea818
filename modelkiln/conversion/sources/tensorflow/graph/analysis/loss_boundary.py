"""Find where a model ends and its losses, metrics and summaries begin: their first steps see no label yet."""

from dataclasses import dataclass

from modelkiln.conversion.sources.tensorflow.graph.analysis.author_names import named_by_author
from modelkiln.conversion.sources.tensorflow.graph.analysis.loop_leftovers import is_a_loop_leftover
from modelkiln.conversion.sources.tensorflow.graph.analysis.training import DISTANCES, LOSS_OPERATORS, TrainingGraph
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import reach
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, data_inputs, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import ADDS, DIVISIONS, SWITCHES

PROBABILITIES = {"Softmax", "Sigmoid"}
# On the way to a loss or a metric, these are never the prediction itself.
_LOSS_STEPS = {
    *("Abs", "ArgMax", "Cast", "Equal", "Exp", "Greater", "GreaterEqual", "Less", "Log", "Log1p", "LogSoftmax"),
    *("Neg", "Pow", "Round", "Select", "SelectV2", "Softplus", "Sqrt", "Square", "SquaredDifference"),
    *("StopGradient", "TopKV2"),
}
# These may end a model or begin a loss.
_EITHER = {
    *("Add", "AddV2", "ClipByValue", "Identity", "Max", "Maximum", "Mean", "Minimum", "Mul", "RealDiv", "Reshape"),
    *("Slice", "Squeeze", "StridedSlice", "Sub", "Sum", "Transpose"),
}
_MEASURES = {"Abs", "L2Loss", "Log", "Log1p", "Pow", "Square"}
_ACTIVATIONS = {"Abs", "Exp", "Softplus", "Sqrt", "Square"}
# A gradient passes through them, so what they give may be what is trained.
_REAL_FUNCTIONS = {
    *("Add", "AddV2", "ClipByValue", "Log", "Log1p", "Max", "Maximum", "Mean", "Minimum", "Mul", "Neg", "Pow"),
    *("Select", "SelectV2", "Sum", *_ACTIVATIONS, *DIVISIONS),
}
_SUMS = {"Mean", "Mul", "Sub", "Sum", *ADDS}
_OPENINGS = {"ArgMax", "Cast", "Identity", "LogSoftmax", "Reshape", "Slice", "Squeeze", "StridedSlice", "Transpose"}


@dataclass(frozen=True)
class Boundary:
    """The nodes on either side of the line between a model and its losses."""

    last: set[str]  # The model's last nodes.
    trained: set[str]  # Those of the model that a loss is computed from.
    peeled: set[str]  # The first steps of losses, metrics and summaries.
    unproven: set[str]  # Last nodes that were found by the kinds of the steps after them, and by nothing else.


def find_boundary(training: TrainingGraph, model: set[str]) -> Boundary:
    """Peel the first steps of the losses off `model`, the nodes that see no label."""
    graph, model = training.graph, set(model)
    top_level, penalties = graph.top_level(), _penalties(training)
    peeled: set[str] = set()
    observers: set[str] = set()  # Peeled nodes that lead only to summaries, updates or shapes.
    measured: set[str] = set()  # Peeled nodes that lead straight into a logarithm or a square.

    def loss_users(node: Node) -> list[Node]:
        users = (user for user in training.users(node.name) if user.name in peeled or user.name in training.loss)
        return [last for user in users for last in (loss_users(user) if user.op == "Identity" else [user])]

    def is_trained(node: Node) -> bool:
        if node.op in PROBABILITIES:
            return bool(loss_users(node))
        if (node.op in _REAL_FUNCTIONS or node.name in penalties) and any(
            _compares_with_a_label(training, node, user) for user in loss_users(node)
        ):
            return True
        is_a_step = (
            node.op in _LOSS_STEPS
            or node.name in penalties
            or _is_a_mere_copy(node)
            or (node.op in _EITHER and _in_loss_scope(training, node))
        )
        return not is_a_step and any(map(training.is_a_difference, loss_users(node)))

    def are_logits(node: Node) -> bool:
        """Whether a cross-entropy takes a tensor that would pass for a step of a loss, such as a negated distance."""
        is_doubted = node.op in (_LOSS_STEPS & _REAL_FUNCTIONS) - {"Log"} or node.name in penalties
        return is_doubted and any(user.op in LOSS_OPERATORS for user in _after_openings(training, node.name, peeled))

    for node in reversed(graph.ordered()):
        if node.name not in model or any(user.name in model for user in training.users(node.name)):
            continue
        users = training.users(node.name)
        is_measured = any(user.op in _MEASURES or user.name in measured for user in users)
        only_observed = bool(training.consumers[node.name]) and all(user.name in observers for user in users)
        is_scaffolding = (
            _is_an_observation(training, node) if only_observed else _is_scaffolding(training, node, is_measured)
        )
        is_scaffolding = is_scaffolding or (bool(users) and (node.name in penalties or _is_a_hinge(training, node)))
        is_scaffolding = is_scaffolding and not are_logits(node)
        if node.name not in top_level or (is_scaffolding and not is_trained(node)):
            observers.update([node.name] if only_observed else [])
            model.remove(node.name)
            peeled.add(node.name)
            measured.update([node.name] if is_measured and node.op != "Sub" else [])
    ends = {name for name in model & top_level if not any(user.name in model for user in training.users(name))}
    trained = {name for name in model & top_level if is_trained(graph.nodes[name])}
    used = {name for name in ends - trained if training.users(name) and not named_by_author(graph.nodes[name])}
    used = {name for name in used if not _is_a_last_activation(training, graph.nodes[name])}
    unproven = {
        name for name in used if training.loss.isdisjoint(user.name for user in _after_openings(training, name, peeled))
    }
    return Boundary(ends, trained, peeled & top_level, unproven)


def _compares_with_a_label(training: TrainingGraph, node: Node, distance: Node) -> bool:
    """Whether `distance` subtracts a label that has not been through the same function as the model's result."""
    graph = training.graph
    labels = [name for name in map(node_name, data_inputs(distance)) if name in training.loss - training.computed]
    if distance.op not in DISTANCES or not labels:
        return False
    return all(graph.nodes[name].op != node.op for name in graph.ancestors(labels) & training.loss)


def _penalties(training: TrainingGraph) -> set[str]:
    """The sizes of differences, and the sums and multiples of those. An autoencoder's loss sees no label."""
    differences = [node for node in training.graph if training.is_a_difference(node)]
    sizes = [node.name for node in differences if node.op == "SquaredDifference"]
    sizes += [user.name for node in differences for user in training.users(node.name) if user.op in _MEASURES]
    return reach(sizes, lambda name: (user.name for user in training.users(name) if user.op in _SUMS))


def _is_a_hinge(training: TrainingGraph, node: Node) -> bool:
    """Whether a node cuts off the distance to a fixed margin at zero."""
    if node.op not in ("Maximum", "Relu"):
        return False
    shifts = (each for each in map(training.graph.producer, data_inputs(node)) if each.op in ("Sub", *ADDS))
    margins = (training.graph.constant(name) for shift in shifts for name in data_inputs(shift))
    return any(margin is not None and not margin.ndim for margin in margins)


def _after_openings(training: TrainingGraph, name: str, peeled: set[str]) -> list[Node]:
    """What uses a node, directly or after steps that any loss may begin with."""
    steps = reach(
        [name], lambda at: (user.name for user in training.users(at) if user.name in peeled and user.op in _OPENINGS)
    )
    return [user for step in steps for user in training.users(step)]


def _is_a_last_activation(training: TrainingGraph, node: Node) -> bool:
    """Whether a layer's result goes only into this function, and is not then merely summed up."""
    if node.op not in _ACTIVATIONS:
        return False
    layer = node_name(training.graph.origin(node.input[0], {"Reshape", "Squeeze"}))
    is_summed = all(user.name in training.collapsed for user in training.users(node.name))
    is_a_layer = layer in training.layers and training.graph.nodes[layer].op not in DISTANCES
    return is_a_layer and len(training.users(layer)) == 1 and not is_summed


def _is_an_observation(training: TrainingGraph, node: Node) -> bool:
    """Of a node that only summaries, updates or shapes use. An author may well plot the prediction itself."""
    is_plotted = any(consumer.op == "HistogramSummary" for consumer in training.consumers[node.name])
    return not (is_plotted or node.op in (*PROBABILITIES, "Tanh")) or node.name in training.collapsed


def _is_scaffolding(training: TrainingGraph, node: Node, is_measured: bool) -> bool:
    consumers, users = training.consumers[node.name], training.users(node.name)
    if node.op in SWITCHES:
        return True
    if not consumers:
        return bool(node.op == "Exit" and _loop_is_used(training, node)) or is_a_loop_leftover(training, node)
    if node.name in training.collapsed or _is_a_mere_copy(node):
        return True
    if (node.op == "ArgMax" and named_by_author(node)) or _is_a_last_activation(training, node):
        return False
    feeds_only_losses = all(user.op in LOSS_OPERATORS for user in users)
    is_flattened = feeds_only_losses and node.op == "Reshape" and len(training.users(node_name(node.input[0]))) > 1
    is_a_penalty = any(training.graph.producer(name).op in _MEASURES for name in data_inputs(node))
    return node.op in _LOSS_STEPS or (
        node.op in _EITHER and (is_measured or is_a_penalty or is_flattened or _in_loss_scope(training, node))
    )


def _in_loss_scope(training: TrainingGraph, node: Node) -> bool:
    """Whether a node is inside a loss function.

    A library's loss function keeps its operators in a name scope, which holds no layer.
    """
    scope = f"{node.name.rpartition('/')[0]}/"
    holds_its_users = all(f"{user.name}/".startswith(scope) for user in training.users(node.name))
    return holds_its_users and not any(layer.startswith(scope) for layer in training.layers)


def _loop_is_used(training: TrainingGraph, exit_node: Node) -> bool:
    graph = training.graph
    condition = node_name(graph.producer(exit_node.input[0]).input[1])
    exits = [user for switch in training.consumers[condition] for user in training.consumers[switch.name]]
    return any(user.op == "Exit" and training.users(user.name) for user in exits)


def _is_a_mere_copy(node: Node) -> bool:
    return node.op == "Identity" and not named_by_author(node)
