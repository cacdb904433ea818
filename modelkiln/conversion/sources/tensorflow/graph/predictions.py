"""Find the tensors that a graph's author would fetch at inference."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from modelkiln.conversion.sources.tensorflow.graph.nodes import Node, data_inputs, node_name, output_types
from modelkiln.conversion.sources.tensorflow.graph.operators import RANDOM, SWITCHES, VARIABLES
from modelkiln.conversion.sources.tensorflow.graph.training import DISTANCES, LOSS_OPERATORS, Anatomy
from modelkiln.conversion.sources.tensorflow.graph.view import Graph

_PROBABILITIES = {"Softmax", "Sigmoid"}
# On the way to a loss or a metric, these are never the prediction itself.
_LOSS_STEPS = {
    *("Abs", "ArgMax", "Cast", "Equal", "Exp", "Greater", "GreaterEqual", "Less", "Log", "Log1p", "LogSoftmax", "Neg"),
    *(
        "Pow",
        "Round",
        "Select",
        "SelectV2",
        "Softplus",
        "Sqrt",
        "Square",
        "SquaredDifference",
        "StopGradient",
        "TopKV2",
    ),
}
# These may end a model or begin a loss.
_EITHER = {
    *("Add", "AddV2", "ClipByValue", "Identity", "Max", "Maximum", "Mean", "Minimum", "Mul", "RealDiv", "Reshape"),
    *("Slice", "Squeeze", "StridedSlice", "Sub", "Sum", "Transpose"),
}
_PACKAGING = {"Concat", "ConcatV2", "ExpandDims", "Pad", "Reshape", "Transpose"}
_MEASURES = {"Abs", "L2Loss", "Log", "Log1p", "Pow", "Square"}
_SEVERAL_RESULTS = {"IdentityN", "PartitionedCall", "Split", "SplitV", "StatefulPartitionedCall", "TopKV2", "Unpack"}
_AUTOMATIC_NAMES = {
    *("add", "arg_max", "clip_by_value", "concat", "div", "gather", "matmul", "stack", "strided_slice", "truediv"),
    *("tofloat", "toint32", "toint64", "expanddims", "tensorarraygatherv3", "pred_id", "switch_t", "switch_f"),
}


@dataclass(frozen=True)
class Prediction:
    node: str
    tensors: list[str]
    inputs: frozenset[str]
    weights: frozenset[str]
    is_loose: bool  # Nothing uses it, so it was made to be fetched.
    randomness: int


def find_predictions(graph: Graph, data: Collection[str], marked: Collection[str]) -> list[Prediction]:
    """`data` are the input nodes that may hold examples; `marked`, the tensors in the author's own collections."""
    anatomy = Anatomy(graph, data)
    model = anatomy.computed - anatomy.loss
    in_collections = _last_of(anatomy, model.intersection(map(node_name, marked)))
    ends, trained = _ends(anatomy, model)

    def described(names: Collection[str | None]) -> list[Prediction]:
        return [_describe(anatomy, node, data, in_collections) for node in graph if node.name in names]

    if not anatomy.has_variables:  # Whoever froze the graph kept what they wanted.
        found = described(ends)
        return [entry for entry in found if entry.is_loose] or found
    chosen = described(in_collections)
    others = described({*ends, *trained, *_under_argmax(anatomy, ends - in_collections)} - in_collections)
    everything = chosen + others
    chosen += [
        entry
        for entry in others
        if not _is_by_product(graph, entry, everything, trained, ends)
        and (entry.is_loose or not any(entry.weights <= mark.weights for mark in described(in_collections)))
    ]
    generators = {entry.node: _generator_under(anatomy, entry, chosen) for entry in chosen}
    return _one_tower([entry for entry in chosen if not generators[entry.node]] + described(set(generators.values())))


def _last_of(anatomy: Anatomy, names: set[str]) -> set[str]:
    return names - anatomy.graph.ancestors(
        source for name in names for source in data_inputs(anatomy.graph.nodes[name])
    )


def _ends(anatomy: Anatomy, model: set[str]) -> tuple[set[str], set[str]]:
    """The model's last nodes once the first steps of its losses are peeled off, and the nodes that it trains."""
    graph, model = anatomy.graph, set(model)
    top_level = graph.top_level()
    peeled: set[str] = set()
    observers: set[str] = set()  # Peeled nodes that lead only to summaries, updates or shapes.
    measured: set[str] = set()  # Peeled nodes that lead straight into a logarithm or a square.

    def loss_users(node: Node) -> list[Node]:
        users = (user for user in anatomy.users(node.name) if user.name in peeled or user.name in anatomy.loss)
        return [last for user in users for last in (loss_users(user) if user.op == "Identity" else [user])]

    def is_trained(node: Node) -> bool:
        if node.op in _PROBABILITIES:
            return bool(loss_users(node))
        is_a_step = (
            node.op in _LOSS_STEPS or _is_a_mere_copy(node) or (node.op in _EITHER and _in_loss_scope(anatomy, node))
        )
        return not is_a_step and any(_is_distance(anatomy, user) for user in loss_users(node))

    for node in reversed(graph.ordered()):
        if node.name not in model or any(user.name in model for user in anatomy.users(node.name)):
            continue
        users = anatomy.users(node.name)
        is_measured = any(user.op in _MEASURES or user.name in measured for user in users)
        only_observed = bool(anatomy.consumers[node.name]) and all(user.name in observers for user in users)
        is_scaffolding = (
            _is_an_observation(anatomy, node) if only_observed else _is_scaffolding(anatomy, node, is_measured)
        )
        if node.name not in top_level or (is_scaffolding and not is_trained(node)):
            observers.update([node.name] if only_observed else [])
            model.remove(node.name)
            peeled.add(node.name)
            measured.update([node.name] if is_measured and node.op != "Sub" else [])
    ends = {name for name in model & top_level if not any(user.name in model for user in anatomy.users(name))}
    return ends, {name for name in model & top_level if is_trained(graph.nodes[name])}


def _is_distance(anatomy: Anatomy, node: Node) -> bool:
    operands = set(map(node_name, data_inputs(node)))
    return node.op in DISTANCES and operands <= anatomy.from_data and operands.isdisjoint(anatomy.collapsed)


def _is_an_observation(anatomy: Anatomy, node: Node) -> bool:
    """Of a node that only summaries, updates or shapes use. An author may well plot the prediction itself."""
    is_plotted = any(consumer.op == "HistogramSummary" for consumer in anatomy.consumers[node.name])
    return not (is_plotted or node.op in (*_PROBABILITIES, "Tanh")) or node.name in anatomy.collapsed


def _is_scaffolding(anatomy: Anatomy, node: Node, is_measured: bool) -> bool:
    consumers, users = anatomy.consumers[node.name], anatomy.users(node.name)
    if node.op in SWITCHES:
        return True
    if not consumers:
        return bool(node.op == "Exit" and _loop_is_used(anatomy, node))
    if node.name in anatomy.collapsed or _is_a_mere_copy(node):
        return True
    if node.op == "ArgMax" and _named_by_author(node):
        return False
    feeds_only_losses = all(user.op in LOSS_OPERATORS for user in users)
    is_flattened = feeds_only_losses and node.op == "Reshape" and len(anatomy.users(node_name(node.input[0]))) > 1
    return node.op in _LOSS_STEPS or (
        node.op in _EITHER and (is_measured or is_flattened or _in_loss_scope(anatomy, node))
    )


def _in_loss_scope(anatomy: Anatomy, node: Node) -> bool:
    """A library's loss function keeps its operators in a name scope, which holds no layer."""
    scope = f"{node.name.rpartition('/')[0]}/"
    holds_its_users = all(f"{user.name}/".startswith(scope) for user in anatomy.users(node.name))
    return holds_its_users and not any(layer.startswith(scope) for layer in anatomy.layers)


def _loop_is_used(anatomy: Anatomy, exit_node: Node) -> bool:
    graph = anatomy.graph
    condition = node_name(graph.producer(exit_node.input[0]).input[1])
    exits = [user for switch in anatomy.consumers[condition] for user in anatomy.consumers[switch.name]]
    return any(user.op == "Exit" and anatomy.users(user.name) for user in exits)


def _named_by_author(node: Node) -> bool:
    name = re.sub(r"_\d+$", "", node.name.rpartition("/")[2]).lower()
    return name not in _AUTOMATIC_NAMES and name != re.sub(r"V\d$", "", node.op).lower()


def _is_a_mere_copy(node: Node) -> bool:
    return node.op == "Identity" and not _named_by_author(node)


def _under_argmax(anatomy: Anatomy, ends: set[str]) -> set[str]:
    """Whoever wants a class often wants its score too."""
    nodes = (anatomy.graph.nodes[name] for name in ends)
    return {node_name(node.input[0]) for node in nodes if node.op == "ArgMax"}


def _describe(anatomy: Anatomy, node: Node, data: Collection[str], marked: Collection[str]) -> Prediction:
    graph = anatomy.graph
    above = graph.ancestors([node.name])
    count = len(output_types(node)) if node.op in _SEVERAL_RESULTS or node.op.startswith("Combined") else 1
    return Prediction(
        node=node.name,
        tensors=[f"{node.name}:{number}" for number in range(count)],
        inputs=frozenset(above.intersection(data)),
        weights=frozenset(name for name in above if graph.nodes[name].op in VARIABLES),
        is_loose=node.name in marked or not anatomy.users(node.name),
        randomness=sum(graph.nodes[name].op in RANDOM for name in above),
    )


def _is_by_product(graph: Graph, entry: Prediction, every: list[Prediction], trained: set[str], ends: set[str]) -> bool:
    node = graph.nodes[entry.node]
    is_part_of_another = any(entry.weights < other.weights for other in every)
    if entry.is_loose:  # Such as the per-step outputs of an RNN whose last state is what gets used.
        return is_part_of_another and not _named_by_author(node) and node.op not in (*_PROBABILITIES, "ArgMax")
    if entry.node in trained or entry.node not in ends or _named_by_author(node):
        return False
    return any(entry.weights <= other.weights and (other.is_loose or other.node in trained) for other in every)


def _generator_under(anatomy: Anatomy, entry: Prediction, every: list[Prediction]) -> str | None:
    """In a GAN, the network that judges real examples also judges made ones. What is wanted is what makes them."""
    graph = anatomy.graph
    judge = next(
        (other for other in every if other.weights < entry.weights and other.inputs.isdisjoint(entry.inputs)), None
    )
    if judge is None or entry.is_loose:
        return None
    made = (graph.ancestors([entry.node]) & anatomy.computed) - graph.descendants(judge.weights)
    last = next((node for node in reversed(graph.ordered()) if node.name in made and node.op not in _PACKAGING), None)
    return str(last.name) if last else None


def _one_tower(predictions: list[Prediction]) -> list[Prediction]:
    """Training often builds the same network again, on other inputs or with dropout. One copy is enough."""

    def merit(entry: Prediction) -> tuple[bool, int]:
        return not entry.is_loose, entry.randomness

    kept = []
    for entry in predictions:
        best = min((other for other in predictions if other.weights == entry.weights), key=merit)
        is_a_copy = entry.inputs.isdisjoint(best.inputs) or (entry.randomness > best.randomness and not entry.is_loose)
        kept += [] if is_a_copy else [entry]
    return kept
