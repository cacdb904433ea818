"""Turn `TensorArray`s into plain tensors.

tf2onnx converts an array only where a loop reads or writes one element each turn, in order. As a tensor with a
row for each element, an array can be used in any way, at the cost of a copy for each write.
"""

import functools
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from tf2onnx import shape_inference

from modelkiln.conversion.sources.tensorflow.exporter.repairs.array_formulas import FORMULAS, WRITES, TensorArray
from modelkiln.conversion.sources.tensorflow.graph.edits.retyping import Retyping, Slot
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, Scope
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    Shape,
    data_inputs,
    shape_of,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.splicing import constant_in, range_end, splice

# Each maker, with the position of its size.
_MAKERS = {
    "EmptyTensorList": None,
    "TensorArrayV3": 0,
    "TensorListFromTensor": None,
    "TensorListReserve": 1,
}
# Each use, with the positions of the array and of its other operands.
_USES: dict[str, tuple[str, list[int]]] = {
    "TensorArrayReadV3": ("read", [2, 1]),
    "TensorArrayGatherV3": ("read", [2, 1]),
    "TensorArrayWriteV3": ("write", [3, 1, 2]),
    "TensorArrayScatterV3": ("scatter", [3, 1, 2]),
    "TensorArraySizeV3": ("size", [1]),
    "TensorArrayConcatV3": ("join", [1]),
    "TensorListGetItem": ("read", [0, 1]),
    "TensorListGather": ("read", [0, 1]),
    "TensorListSetItem": ("write", [0, 1, 2]),
    "TensorListScatterIntoExistingList": ("scatter", [0, 2, 1]),
    "TensorListPushBack": ("append", [0, 1]),
    "TensorListResize": ("resize", [0, 1]),
    "TensorListLength": ("size", [0]),
    "TensorListConcatV2": ("join", [0]),
    "TensorListStack": ("stack", [0]),
}
# The uses that state the shape of the elements, and where.
_SHAPE_POSITIONS = {"TensorListConcatV2": 1, "TensorListGather": 2, "TensorListGetItem": 2, "TensorListStack": 1}
OPERATORS = {*_MAKERS, *_USES}


def has_arrays(graph: Graph) -> bool:
    return any(node.op in _MAKERS for node in graph.all_nodes())


def as_plain_tensors(graph: Graph) -> Graph:
    survey = _Survey(graph)
    _rewrite(graph.copy(), survey.arrays, survey.note_use)  # On a copy, only to learn how each array is used.
    result = graph.copy()
    _rewrite(result, survey.arrays, _replace_use)
    return result


def _rewrite(
    graph: Graph, arrays: dict[tuple[str, str], TensorArray], on_use: Callable[[Scope, Node, TensorArray], list[int]]
) -> None:
    retyping = Retyping(graph, on_use)

    def start(scope: Scope, function: str) -> dict[Slot, TensorArray]:
        made = {}
        for node in [node for node in scope.nodes.values() if node.op in _MAKERS]:
            dtype = tf.as_dtype(node.attr["dtype" if node.op == "TensorArrayV3" else "element_dtype"].type)
            grows = node.op == "TensorArrayV3" and node.attr["dynamic_size"].b
            made[node.name, 0] = arrays.setdefault((function, node.name), TensorArray(dtype, grows))
            if node.op == "TensorArrayV3":  # Its "flow" output, which orders the uses, now holds the content.
                made[node.name, 1] = made.pop((node.name, 0))
            if on_use is _replace_use:
                _replace_maker(scope, node, arrays[function, node.name])
        return made

    main = graph.scope()
    retyping.follow(main, start(main, ""))
    for name in sorted(graph.functions):
        if any(node.op in _MAKERS for node in graph.functions[name].node_def):
            retyping.follow_in_function(name, functools.partial(start, function=name))


class _Survey:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.arrays: dict[tuple[str, str], TensorArray] = {}

    @cached_property
    def _imported(self) -> Any:
        with tf.Graph().as_default() as imported:
            tf.graph_util.import_graph_def(self._graph.to_proto(), name="")
        return shape_inference.infer_shape(imported, {})

    def note_use(self, scope: Scope, node: Node, array: TensorArray) -> list[int]:
        action = _USES[node.op][0]
        array.is_joined |= action == "join"
        array.grows |= action == "scatter" and node.op.startswith("TensorList")
        array.grows |= "resize_if_index_out_of_bounds" in node.attr and node.attr["resize_if_index_out_of_bounds"].b
        if (stated := _stated_element_shape(scope, node)) is not None:
            array.element_shape = stated
        elif array.element_shape is None and action in WRITES and node.op.endswith("V3") and not scope.in_function:
            rank = self._imported.get_tensor_by_name(data_inputs(node)[2]).shape.rank
            array.element_shape = None if rank is None else [None] * (rank - (action == "scatter"))
        return [0] if action in WRITES else []


def _stated_element_shape(scope: Scope, node: Node) -> Shape:
    """The shape that a use states for the elements. It is the result's too if the loop that writes them never runs."""
    if node.op in _SHAPE_POSITIONS:
        sizes = constant_in(scope, node.input[_SHAPE_POSITIONS[node.op]])
        return None if sizes is None or not sizes.ndim else [int(size) if size >= 0 else None for size in sizes]
    if node.op == "TensorArrayConcatV3":
        others = shape_of(node.attr["element_shape_except0"].shape)
        return None if others is None else [None, *others]
    return shape_of(node.attr["element_shape"].shape) if node.op == "TensorArrayGatherV3" else None


def _replace_maker(scope: Scope, node: Node, array: TensorArray) -> None:
    if node.op == "TensorListFromTensor":
        splice(scope, node, tf.identity, [(node.input[0], array.dtype)])
        return

    def empty(size: Any) -> Any:
        # Shape inference takes a loop variable to keep the shape that it starts with, so the sizes go through two
        # operators that export as nothing: TensorFlow cannot see through the first, and tf2onnx does not fold
        # the second.
        sizes = tf.stack([size * (not array.is_joined), *array.first_sizes])
        hidden, _ = tf.identity_n([tf.raw_ops.Print(input=sizes, data=[], first_n=0), size])
        return tf.fill(hidden, tf.zeros((), array.dtype))

    if (position := _MAKERS[node.op]) is None:
        splice(scope, node, lambda _: empty(tf.constant(0)), [(node.input[1], tf.int32)])
    elif node.op == "TensorArrayV3":
        splice(scope, node, lambda size: tf.identity_n([size, empty(size)]), [(node.input[position], tf.int32)])
    else:
        splice(scope, node, empty, [(node.input[position], tf.int32)])


def _replace_use(scope: Scope, node: Node, array: TensorArray) -> list[int]:
    action, positions = _USES[node.op]
    if array.is_joined and action not in ("write", "append", "join"):
        raise ValueError(f"the TensorArray at {node.name} is both joined and used element by element")
    if action == "scatter" and _counts_from_zero(scope, node.input[positions[1]]):
        action = "fill"
    formula, operands = FORMULAS[action]
    types = [array.dtype, *(array.dtype if operand == "elements" else tf.int32 for operand in operands)]
    inputs = [node.input[at] for at in positions]
    splice(scope, node, functools.partial(formula, array), list(zip(inputs, types, strict=True)))
    return [0] if action in WRITES else []


def _counts_from_zero(scope: Scope, indices: str) -> bool:
    if (known := constant_in(scope, indices)) is not None:
        return np.array_equal(known, np.arange(known.size))
    return range_end(scope, indices) is not None
