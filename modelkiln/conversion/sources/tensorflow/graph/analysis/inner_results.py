"""Find tensors inside a network that its author may fetch too. Names are hints here, so they lead only to warnings."""

import re
from collections.abc import Collection

from modelkiln.conversion.sources.tensorflow.graph.analysis.author_names import named_by_author
from modelkiln.conversion.sources.tensorflow.graph.analysis.training import TrainingGraph
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import GATES, LAYERS, MOVES

_REPRESENTATIONS = {"bottleneck", "descriptor", "embedding", "embeddings", "features", "latent", "representation"}
_ANY_INPUT = {"data", "image", "images", "in", "input", "inputs", "placeholder", "x"}


def inner_results(training: TrainingGraph, outputs: Collection[str], inputs: Collection[str]) -> set[str]:
    """The nodes that may be results beside these outputs: a state to feed back, or an embedding."""
    graph = training.graph
    inner = graph.top_level() & (training.computed - training.loss)
    named = {name for name in inner if named_by_author(graph.nodes[name])}
    given = {node_name(graph.origin(name, through)) for name in outputs for through in ((), {"Pack", *MOVES})}
    given.update(outputs)
    states = {name for name in inner if _ends_a_loop_from(graph, name, inputs)}
    states.update(name for name in named if len(inputs) > 1 and any(_renews(graph, name, each) for each in inputs))
    after_a_product = training.downstream([name for name in training.layers if graph.nodes[name].op in LAYERS])
    embeddings = {name for name in named & after_a_product if _words(name)[-1] in _REPRESENTATIONS}
    return {name for names in (states, embeddings) if names.isdisjoint(given) for name in names}


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", name.rpartition("/")[2].lower()) or [""]


def _ends_a_loop_from(graph: Graph, name: str, inputs: Collection[str]) -> bool:
    """Whether a node is the last value of a loop variable whose first value is fed."""
    if graph.nodes[name].op != "Exit":
        return False
    return node_name(graph.origin(name, {"Exit", "Merge", *GATES, *MOVES})) in inputs


def _renews(graph: Graph, name: str, placeholder: str) -> bool:
    """Whether a node is named after an input and has its shape, as `new_state` is after `state`."""
    shape, fed = (graph.stated_shapes.get(f"{each}:0") for each in (name, placeholder))
    shared = set(_words(name)).intersection(_words(placeholder)) - _ANY_INPUT
    return bool(shared) and ("state" in shared or (shape is not None and shape == fed))
