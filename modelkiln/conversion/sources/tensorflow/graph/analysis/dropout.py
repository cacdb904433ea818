"""Find dropout by its structure, in each form that TensorFlow has written it, and in their variants.

x / keep * floor(keep + noise)            up to 1.12
x * scale * cast(noise >= rate)           1.13 to 2.12
where(noise >= rate, x * scale, 0)        since
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import tensorflow as tf

from modelkiln.conversion.sources.tensorflow.graph.analysis.arithmetic import SAME_VALUE, Probe
from modelkiln.conversion.sources.tensorflow.graph.edits.branches import SELECTS, evaluate
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, data_inputs, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import ADDS, DIVISIONS
from modelkiln.conversion.sources.tensorflow.graph.structure.training_nodes import Dropout

# The amount at which each comparison keeps everything, if the noise is its first operand.
_KEEPS_ALL_AT = {"Greater": 0, "GreaterEqual": 0, "Less": 1, "LessEqual": 1}
_ROUNDING = {tf.float16.as_datatype_enum: 2**-9, tf.bfloat16.as_datatype_enum: 2**-6}


def find_dropouts(graph: Graph) -> list[Dropout]:
    """Each tensor that a random mask zeroes in part, whether or not a scale makes up for it."""
    if not any(node.op == "RandomUniform" for node in graph):
        return []
    consumers = graph.consumers()
    found = (next(_readings(graph, node, consumers[node.name]), None) for node in graph if node.op in ("Mul", *SELECTS))
    return [dropout for dropout in found if dropout]


def is_off(graph: Graph, dropout: Dropout) -> bool:
    """Whether the graph fixes the dropout's amount at the one that keeps everything."""
    amount = evaluate(graph, dropout.amount)
    return amount is not None and bool((amount == dropout.amount_when_off).all())


def _readings(graph: Graph, node: Node, users: list[Node]) -> Iterator[Dropout]:
    """The ways in which a product or a selection is a dropout. Those with a scale come first."""
    inputs = data_inputs(node)
    if node.op in SELECTS and Probe(graph)(inputs[2]) != 0:
        return
    for mask, masked in [inputs[:2]] if node.op in SELECTS else (inputs, inputs[::-1]):
        for bare_mask, scale in _scalings(graph, graph.origin(mask, SAME_VALUE)):
            if (found := _masking(graph, node, bare_mask, masked)) and _makes_up_for(graph, scale, found):
                yield replace(found, is_scaled=True)
        if not (found := _masking(graph, node, mask, masked)):
            continue
        for source, scale in _scalings(graph, masked):
            if _makes_up_for(graph, scale, found):
                yield replace(found, source=source, is_scaled=True)
        for user in users if len(users) == 1 else ():
            for source, scale in _scalings(graph, user.name):
                if node_name(source) == node.name and _makes_up_for(graph, scale, found):
                    yield replace(found, node=user.name, is_scaled=True)
        yield found


def _masking(graph: Graph, node: Node, mask: str, masked: str) -> Dropout | None:
    maker = graph.producer(graph.origin(mask, SAME_VALUE))
    if maker.op in _KEEPS_ALL_AT:
        (first, second), off = data_inputs(maker), _KEEPS_ALL_AT[maker.op]
        orders = [(first, second, off), (second, first, 1 - off)]
    elif maker.op == "Floor" and (addition := graph.producer(maker.input[0])).op in ADDS:
        first, second = data_inputs(addition)
        orders = [(first, second, 1), (second, first, 1)]
    else:
        return None
    for noise, amount, off in orders:
        if _is_plain_noise(graph, noise):
            return Dropout(node.name, masked, maker.name, amount, off, is_scaled=False)
    return None


def _is_plain_noise(graph: Graph, tensor: str) -> bool:
    """Whether it is uniform from 0 to 1. `random_uniform` scales and shifts even into the range that it has."""
    noise = graph.origin(tensor, {"Mul", *ADDS, *SAME_VALUE})
    is_uniform = graph.producer(noise).op == "RandomUniform"
    return is_uniform and all(Probe(graph, {noise: end})(tensor) == end for end in (0, 1))


def _scalings(graph: Graph, tensor: str) -> list[tuple[str, tuple[str, int]]]:
    """Each way to read a tensor as another one times a scale. A scale is a tensor with its exponent, 1 or -1."""
    node = graph.producer(tensor)
    if node.op not in ("Mul", *DIVISIONS):
        return []
    first, second = data_inputs(node)
    return [(first, (second, 1)), (second, (first, 1))] if node.op == "Mul" else [(first, (second, -1))]


def _makes_up_for(graph: Graph, scale: tuple[str, int], dropout: Dropout) -> bool:
    """Whether the scale times the share that is kept is 1."""
    probe, (tensor, exponent) = Probe(graph), scale
    amount, factor = probe(dropout.amount), probe(tensor)
    keep = amount if dropout.amount_when_off else 1 - amount
    rounding = _ROUNDING.get(graph.nodes[dropout.node].attr["T"].type, 1e-5)
    return bool(factor) and math.isclose(keep * factor**exponent, 1, rel_tol=rounding)
