"""Find dropout by its structure, in each form that TensorFlow has written it.

x / keep * floor(keep + noise)            up to 1.12
x * scale * cast(noise >= rate)           1.13 to 2.12
where(noise >= rate, x * scale, 0)        since
"""

from collections.abc import Iterator

from modelkiln.conversion.sources.tensorflow.graph.edits.branches import SELECTS, evaluate
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, data_inputs
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import GATES
from modelkiln.conversion.sources.tensorflow.graph.structure.training_nodes import Dropout

_ADDS = {"Add", "AddV2"}
_DIVISIONS = {"Div", "RealDiv"}


def find_dropouts(graph: Graph) -> list[Dropout]:
    if not any(node.op == "RandomUniform" for node in graph):
        return []
    return [dropout for node in graph if node.op in ("Mul", *SELECTS) for dropout in _ending_at(graph, node)]


def keep_probability(graph: Graph, dropout: Dropout) -> float | None:
    """The share of values that a dropout keeps, if the graph fixes it."""
    amount = evaluate(graph, dropout.amount)
    if amount is None or amount.ndim:
        return None
    return (float(amount) if dropout.amount_when_off else 1 - float(amount)) or None


def _ending_at(graph: Graph, node: Node) -> Iterator[Dropout]:
    inputs = data_inputs(node)
    for mask, scaled in [inputs[:2]] if node.op in SELECTS else (inputs, inputs[::-1]):
        found = _amount_in(graph, mask)
        if found and (source := _unscaled(graph, scaled, found[0])):
            yield Dropout(node.name, source, scaled, *found)


def _amount_in(graph: Graph, mask: str) -> tuple[str, float] | None:
    node = graph.producer(graph.origin(mask, {"Cast", *GATES}))
    if node.op == "GreaterEqual" and _is_noise(graph, node.input[0]):
        return data_inputs(node)[1], 0
    if node.op == "Floor" and (addition := graph.producer(node.input[0])).op in _ADDS:
        for keep, noise in (data_inputs(addition), data_inputs(addition)[::-1]):
            if _is_noise(graph, noise):
                return keep, 1
    return None


def _is_noise(graph: Graph, tensor: str) -> bool:
    """Whether it is uniform noise. `random_uniform` scales and shifts even into the range that it already has."""
    return bool(graph.producer(graph.origin(tensor, {"Mul", *_ADDS, *GATES})).op == "RandomUniform")


def _unscaled(graph: Graph, tensor: str, amount: str) -> str | None:
    """The tensor before the scaling. Only dropout that makes up for what it drops equals that at inference."""
    node = graph.producer(tensor)
    if node.op not in ("Mul", *_DIVISIONS):
        return None
    source, scale = data_inputs(node)
    scale_sources, amount_sources = _leaves(graph, scale), _leaves(graph, amount)
    return source if scale_sources <= amount_sources else None


def _leaves(graph: Graph, tensor: str) -> set[str]:
    """What a tensor is computed from, constants aside."""
    nodes = (graph.nodes[name] for name in graph.ancestors([graph.origin(tensor, GATES)]))
    return {node.name for node in nodes if node.op != "Const" and not data_inputs(node)}
