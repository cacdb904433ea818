"""Make a Fourier transform of length 0 an error. TensorFlow aborts on one, as in irfft(rfft(x)) of a single sample."""

import tensorflow as tf

from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, Scope
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, edited, make_node, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.splicing import rewrite_each

_WITH_LENGTHS = {f"{kind}{count}" for kind in ("RFFT", "IRFFT") for count in ("", "2D", "3D")}


def guard_lengths(graph: Graph) -> None:
    """Multiply each computed length by its quotient with itself, which fails for 0 and changes no other."""
    rewrite_each(graph, _WITH_LENGTHS, _guard)


def has_computed_lengths(graph: Graph) -> bool:
    return any(node.op in _WITH_LENGTHS and graph.constant(node.input[1]) is None for node in graph)


def _guard(scope: Scope, node: Node) -> None:
    signal, lengths, *controls = node.input
    if getattr(scope.nodes.get(node_name(lengths)), "op", None) == "Const":
        return
    int32 = tf.int32.as_datatype_enum
    ones = make_node(f"{node.name}/guard/ones", "FloorDiv", [lengths, lengths], T=int32)
    guarded = make_node(f"{node.name}/guard/lengths", "Mul", [lengths, ones.name], T=int32)
    scope.nodes |= {each.name: each for each in (ones, guarded, edited(node, [signal, guarded.name, *controls]))}
