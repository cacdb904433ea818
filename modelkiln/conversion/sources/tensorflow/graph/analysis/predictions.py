"""Find the tensors that a graph's author would fetch at inference."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import combinations

import tensorflow as tf

from modelkiln.conversion.sources.tensorflow.graph.analysis.arithmetic import ARITHMETIC
from modelkiln.conversion.sources.tensorflow.graph.analysis.author_names import named_by_author
from modelkiln.conversion.sources.tensorflow.graph.analysis.inner_results import inner_results
from modelkiln.conversion.sources.tensorflow.graph.analysis.judges import judged_node, possibly_judged
from modelkiln.conversion.sources.tensorflow.graph.analysis.loss_boundary import PROBABILITIES, Boundary, find_boundary
from modelkiln.conversion.sources.tensorflow.graph.analysis.training import TrainingGraph
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, data_inputs, node_name, output_types
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import MOVES, RANDOM, VARIABLES, WHILES

_PACKAGING = {"Concat", "ConcatV2", "ExpandDims", "Pad", "Reshape", "Transpose"}
# A recurrent layer leaves its steps and its state behind in one of these, whether or not its author wants them.
_LEFT_BY_LOOPS = {"Exit", "Pack", "TensorArrayGatherV3", "TensorArrayReadV3", "TensorListStack", *WHILES}
_SEVERAL_RESULTS = {"IdentityN", "Split", "SplitV", "TopKV2", "Unpack"}
_MAX_MARKED = 4  # A collection with more lists every layer.
_MAX_NAMED_STEPS = 2  # An author who names more of them names everything.


@dataclass(frozen=True)
class Prediction:
    """A node that may be one of the model's outputs, with what it is computed from."""

    node: str
    tensors: list[str]
    inputs: frozenset[str]
    weights: frozenset[str]
    is_loose: bool  # Nothing uses it, so it was made to be fetched.
    randomness: int


@dataclass(frozen=True)
class Predictions:
    """The likely outputs of a graph, and the tensors about which nothing proves that choice."""

    likely: list[Prediction]
    doubtful: list[str]


def find_predictions(graph: Graph, data: Collection[str], marked: Collection[str]) -> Predictions:
    """The likely outputs. `data` are the inputs that may hold examples, `marked` those in the author's collections."""
    training = TrainingGraph(graph, data)
    model = training.computed - training.loss
    in_collections = model.intersection(map(node_name, marked))
    if len(in_collections) > _MAX_MARKED:
        in_collections = _last_of(training, in_collections)
    boundary = find_boundary(training, model)
    last_nodes, trained = boundary.last, boundary.trained

    def described(names: Collection[str | None]) -> list[Prediction]:
        nodes = (node for node in graph if node.name in names and graph.dtype(node.name) != tf.variant)
        return [_describe(training, node, data, in_collections) for node in nodes]

    if not training.has_variables:  # Whoever froze the graph kept what they wanted.
        found = described(last_nodes)
        ends = [entry for entry in found if entry.is_loose] or found
        return _with_doubts(training, ends + described(_named_ends_from_shapes(training, data)), boundary, ())
    marks = described(in_collections)
    others = described({*last_nodes, *trained, *_under_argmax(training, last_nodes - in_collections)} - in_collections)
    chosen = marks + [
        entry
        for entry in others
        if not _is_by_product(graph, entry, marks + others, trained, last_nodes)
        and (entry.is_loose or not any(entry.weights <= mark.weights for mark in marks))
    ]
    earlier = {entry.node: _before_labels(training, entry) for entry in chosen}
    chosen = [entry for entry in chosen if earlier[entry.node] == entry.node]
    chosen += described(set(earlier.values()) - {entry.node for entry in chosen})
    judged = _judged(training, chosen)
    judges = [entry for entry in chosen if any(entry.node in pair for pair in judged)]
    chosen = [entry for entry in chosen if entry not in judges]
    chosen += described(set(judged.values()) - {entry.node for entry in chosen})
    generators = {entry.node: _generator_under(training, entry, chosen) for entry in chosen}
    towers = [entry for entry in chosen if not generators[entry.node]]
    towers += described(set(generators.values()) - {entry.node for entry in towers})
    joins = [entry for entry in towers if _joins_towers(entry, towers)]
    chosen = _one_tower([entry for entry in towers if entry not in joins])
    # The first steps of a loss look like the last of a model, so one that the author named is given as well.
    steps = (boundary.peeled - training.collapsed).union(entry.node for entry in joins)
    named = {
        name for name in steps if named_by_author(graph.nodes[name]) and graph.stated_shapes.get(f"{name}:0") != []
    }
    named = _last_of(training, named - graph.ancestors(entry.node for entry in chosen))
    added = [entry for entry in described(named) if any(_costs_nothing(entry, other) for other in chosen)]
    chosen += added if len(added) <= _MAX_NAMED_STEPS else []
    unused = [entry.node for entry in marks + others if _may_be_wanted(training, entry, chosen)]
    unused += [entry.node for entry in judges if entry.weights and any(entry.node == real for _, real in judged)]
    return _with_doubts(training, chosen, boundary, {*named, *unused})


def _named_ends_from_shapes(training: TrainingGraph, data: Collection[str]) -> set[str]:
    """The ends that depend on an input through shapes alone, such as a count of boxes, if their author named them."""
    graph = training.graph
    names = (graph.descendants(data) & graph.top_level()) - training.from_data - training.bookkeeping
    return {name for name in names if not training.consumers[name] and named_by_author(graph.nodes[name])}


def _may_be_wanted(training: TrainingGraph, entry: Prediction, chosen: list[Prediction]) -> bool:
    """Whether an end that nothing uses computes something of its own, rather than repeating a part of the outputs."""
    graph = training.graph

    def steps(prediction: Prediction) -> set[tuple[object, ...]]:
        nodes = (graph.nodes[name] for name in graph.ancestors([prediction.node]) & training.from_data)
        return {(node.op, *_numbers_in(graph, node)) for node in nodes if node.op not in MOVES and node.input}

    if not entry.is_loose or graph.producer(graph.origin(entry.node, MOVES)).op in _LEFT_BY_LOOPS:
        return False
    copies = (other for other in chosen if other.weights == entry.weights)
    is_for_training = any(other.weights >= entry.weights and other.randomness < entry.randomness for other in chosen)
    return not is_for_training and not any(steps(entry) <= steps(other) for other in copies)


def _numbers_in(graph: Graph, node: Node) -> list[float]:
    constants = map(graph.constant, data_inputs(node) if node.op in ARITHMETIC else ())
    return [each.item() for each in constants if each is not None and each.size == 1]


def _costs_nothing(entry: Prediction, other: Prediction) -> bool:
    return entry.inputs <= other.inputs and entry.randomness <= other.randomness


def _with_doubts(
    training: TrainingGraph, chosen: list[Prediction], boundary: Boundary, left: Collection[str]
) -> Predictions:
    """Add what was left out although its author named it or made it to be fetched. `left` may be such nodes."""
    graph = training.graph
    ends = (training.ends - training.collapsed) & graph.top_level()
    wanted = {
        name
        for name in ends
        if (named_by_author(graph.nodes[name]) or (name in training.loss and not training.compares(name)))
        and not training.is_a_proven_measure(name)
    }
    left_out = wanted.union(left, training.named_ends_of_gradients()) - graph.ancestors(entry.node for entry in chosen)
    doubtful = (
        training.unproven | left_out | (boundary.unproven & {entry.node for entry in chosen if not entry.is_loose})
    )
    if training.has_variables:
        inputs = {name for entry in chosen for name in entry.inputs}
        doubtful |= inner_results(training, [entry.node for entry in chosen], inputs)
        doubtful |= possibly_judged(training, [entry.node for entry in chosen if not entry.is_loose])
    return Predictions(chosen, [f"{node.name}:0" for node in graph if node.name in doubtful])


def _last_of(training: TrainingGraph, names: set[str]) -> set[str]:
    sources = (source for name in names for source in data_inputs(training.graph.nodes[name]))
    return names - training.graph.ancestors(sources)


def _under_argmax(training: TrainingGraph, last_nodes: set[str]) -> set[str]:
    """The scores under each ArgMax, since whoever wants a class often wants its score too."""
    nodes = (training.graph.nodes[name] for name in last_nodes)
    return {node_name(node.input[0]) for node in nodes if node.op == "ArgMax"}


def _describe(training: TrainingGraph, node: Node, data: Collection[str], marked: Collection[str]) -> Prediction:
    graph = training.graph
    above = graph.ancestors([node.name])
    count = len(output_types(node)) if node.op in _SEVERAL_RESULTS or node.op.startswith("Combined") else 1
    return Prediction(
        node=node.name,
        tensors=[f"{node.name}:{number}" for number in range(count)],
        inputs=frozenset(above.intersection(data)),
        weights=frozenset(name for name in above if graph.nodes[name].op in VARIABLES),
        is_loose=node.name in marked or not training.users(node.name),
        randomness=sum(graph.nodes[name].op in RANDOM for name in above),
    )


def _is_by_product(
    graph: Graph, entry: Prediction, every: list[Prediction], trained: set[str], last_nodes: set[str]
) -> bool:
    node = graph.nodes[entry.node]
    is_part_of_another = any(entry.weights < other.weights for other in every)
    if entry.is_loose:  # Such as the per-step outputs of an RNN whose last state is what gets used.
        return is_part_of_another and not named_by_author(node) and node.op not in (*PROBABILITIES, "ArgMax")
    if entry.node in trained or entry.node not in last_nodes or named_by_author(node):
        return False
    return any(entry.weights <= other.weights and (other.is_loose or other.node in trained) for other in every)


def _before_labels(training: TrainingGraph, entry: Prediction) -> str:
    """A prediction's node before any last steps that fit it to the shape of a label, for a loss."""
    graph, name = training.graph, entry.node
    while not entry.is_loose and not training.labels.isdisjoint(graph.ancestors([name])):
        sources = [each for each in map(node_name, data_inputs(graph.nodes[name])) if each in training.computed]
        if name in training.layers or len(sources) != 1 or name not in graph.top_level():
            return entry.node
        (name,) = sources
    return name


def _judged(training: TrainingGraph, every: list[Prediction]) -> dict[tuple[str, str], str]:
    """Each generator that shares an input with its judge, by the judge's ends on generated and on real examples."""
    used = [entry for entry in every if not entry.is_loose]
    pairs = [(a.node, b.node) for a in used for b in used if b.weights < a.weights and a.inputs & b.inputs]
    return {pair: node for pair in pairs if (node := judged_node(training, *pair))}


def _generator_under(training: TrainingGraph, entry: Prediction, every: list[Prediction]) -> str | None:
    """The generator's output, if this is a GAN's discriminator applied to generated examples."""
    graph = training.graph
    judges = (other for other in every if other.weights < entry.weights and other.inputs.isdisjoint(entry.inputs))
    judge = next(judges, None)
    if judge is None or entry.is_loose:
        return None
    made = (graph.ancestors([entry.node]) & training.computed) - graph.descendants(judge.weights)
    last = next((node for node in reversed(graph.ordered()) if node.name in made and node.op not in _PACKAGING), None)
    return str(last.name) if last else None


def _joins_towers(entry: Prediction, every: list[Prediction]) -> bool:
    """Whether it combines, for a loss, two copies of one network that each have a prediction of their own."""
    copies = [other.inputs for other in every if other.weights == entry.weights and other.inputs < entry.inputs]
    return not entry.is_loose and any(one.isdisjoint(other) for one, other in combinations(copies, 2))


def _one_tower(predictions: list[Prediction]) -> list[Prediction]:
    """One copy of each network. Training often builds it again, on other inputs or with dropout."""

    def merit(entry: Prediction) -> tuple[bool, int, int]:
        return not entry.is_loose, entry.randomness, -sum(entry.inputs == other.inputs for other in predictions)

    kept = []
    for entry in predictions:
        best = min((other for other in predictions if other.weights == entry.weights), key=merit)
        is_a_copy = entry.inputs.isdisjoint(best.inputs) or (entry.randomness > best.randomness and not entry.is_loose)
        kept += [] if is_a_copy else [entry]
    return kept
