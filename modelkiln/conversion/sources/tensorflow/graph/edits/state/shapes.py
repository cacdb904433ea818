"""Find the axes along which a piece of state changes its size."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import tensorflow as tf
from google.protobuf.message import EncodeError

from modelkiln.conversion.core.state import State
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.graph.reading.refusals import stateful_model
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, make_placeholder, shape_of

Sizes = list[int | None]


def declared_sizes(variable: Node, writes: Collection[Node], saved: Array) -> Sizes:
    """The saved value's sizes, with None for those that the graph allows to change."""
    declared = shape_of(variable.attr["shape"].shape)
    is_unchecked = any(node.op == "Assign" and not node.attr["validate_shape"].b for node in writes)
    if declared is None or len(declared) != saved.ndim or is_unchecked:
        return [None] * saved.ndim
    return [None if size is None else actual for size, actual in zip(declared, saved.shape, strict=True)]


def with_changing_axes(graph: Graph, pieces: Mapping[str, State], declared: Mapping[str, Sizes]) -> dict[str, State]:
    """The pieces, by variable, with a symbol for each open size that shape inference cannot prove to stay."""
    pieces = dict(pieces)
    while any(None in declared[variable] for variable in pieces):
        following = _next_shapes(graph, pieces.values())
        widened = {
            name: _widened(name, piece, declared[name], following[piece.output]) for name, piece in pieces.items()
        }
        if all(widened[name].shape == piece.shape for name, piece in pieces.items()):
            break
        pieces = widened
    return pieces


def placeholder_for(piece: State) -> Node:
    return make_placeholder(piece.input, tf.as_dtype(piece.initial.dtype).as_datatype_enum, piece.shape)


def _widened(variable: str, piece: State, declared: Sizes, following: tf.TensorShape) -> State:
    if following.rank not in (None, len(declared)):
        raise stateful_model(
            [variable],
            f"It is saved with {len(declared)} axes, and a run leaves it with {following.rank}.",
            "Give it an initial value of the same rank as its later values, and save the model again.",
        )
    sizes = zip(piece.shape, declared, following.with_rank(len(declared)).as_list(), strict=True)
    stem = piece.input.replace(".", "_")
    shape = [size if size in (fixed, after) else f"{stem}_{axis}" for axis, (size, fixed, after) in enumerate(sizes)]
    return replace(piece, shape=shape)


def _next_shapes(graph: Graph, pieces: Collection[State]) -> dict[str, tf.TensorShape]:
    graph = replace(graph, nodes=graph.nodes | {piece.input: placeholder_for(piece) for piece in pieces})
    outputs = [piece.output for piece in pieces]
    try:
        with tf.Graph().as_default():
            nodes = tf.graph_util.import_graph_def(graph.pruned(outputs).to_proto(), return_elements=outputs)
    except (ValueError, EncodeError, tf.errors.OpError):  # Then nothing is proven, and the export says what is wrong.
        return dict.fromkeys(outputs, tf.TensorShape(None))
    return {name: node.outputs[0].shape for name, node in zip(outputs, nodes, strict=True)}
