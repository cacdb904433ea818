"""Turn `TensorArray`s into plain tensors.

tf2onnx converts an array only where a loop reads or writes one element each turn, in order. As a tensor with a
row for each element, an array can be used in any way, at the cost of a copy for each write.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tensorflow as tf
from tf2onnx import shape_inference

from modelkiln.conversion.sources.tensorflow.graph.edits.retyping import Retyping, Slot
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, Scope, reach
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    Shape,
    data_inputs,
    edited,
    node_name,
    shape_of,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import WHILES

_MAKERS = {"TensorArrayV3", "TensorListReserve", "TensorListFromTensor"}
# Each use, with the positions of the array and of its other operands.
_USES: dict[str, tuple[str, list[int]]] = {
    "TensorArrayReadV3": ("read", [2, 1]),
    "TensorArrayGatherV3": ("read", [2, 1]),
    "TensorArrayWriteV3": ("write", [3, 1, 2]),
    "TensorArrayScatterV3": ("fill", [3, 2]),
    "TensorArraySizeV3": ("size", [1]),
    "TensorArrayConcatV3": ("join", [1]),
    "TensorListGetItem": ("read", [0, 1]),
    "TensorListSetItem": ("write", [0, 1, 2]),
    "TensorListLength": ("size", [0]),
    "TensorListConcatV2": ("join", [0]),
    "TensorListStack": ("stack", [0]),
}
_COUNTING = {"Const", "Enter", "Identity", "LogicalAnd", "LoopCond", "Merge", "NoOp", "Shape", "StridedSlice"}
OPERATORS = {*_MAKERS, *_USES}


@dataclass
class _Array:
    dtype: tf.DType
    element_shape: Shape = None
    is_joined: bool = False  # Its elements differ in length, so it holds them end to end.

    @property
    def shape(self) -> list[int | None] | None:
        return None if self.element_shape is None else [None] * (len(self.element_shape) + (not self.is_joined))

    @property
    def first_sizes(self) -> list[int]:
        """The sizes after the first axis, until something is written. One that is not stated is 1, to be broadcast."""
        return [size if isinstance(size, int) else 1 for size in (self.element_shape or [])[self.is_joined :]]


def has_arrays(graph: Graph) -> bool:
    return any(node.op in _MAKERS for node in graph.all_nodes())


def may_be_filled_in_part(graph: Graph, inputs: Collection[str]) -> bool:
    """Whether an array has a size, while the data may end a loop early. tf2onnx would leave out the rows of zeros."""

    def has_a_size(node: Node) -> bool:
        return bool(node.op == "TensorListReserve" or (node.op == "TensorArrayV3" and not node.attr["dynamic_size"].b))

    def operands(name: str) -> list[str]:
        node = graph.nodes[name]
        return [] if node.op in ("Enter", "Merge") else list(map(node_name, data_inputs(node)))

    tests = [graph.nodes[name] for name in reach((node.name for node in graph if node.op == "LoopCond"), operands)]
    limits = {node.name for node in tests if node.op == "Enter"}
    for loop in (node for node in graph.all_nodes() if node.op in WHILES):
        condition = graph.functions[loop.attr["cond"].func.name]
        tests += condition.node_def
        read = {node_name(name) for node in condition.node_def for name in node.input}
        arguments = zip(condition.signature.input_arg, loop.input, strict=False)
        limits.update(node_name(given) for argument, given in arguments if argument.name in read)
    only_counts = all(node.op in _COUNTING or (node.op == "Less" and node.attr["T"].type == tf.int32) for node in tests)
    follows_the_data = not only_counts or not limits.isdisjoint(graph.descendants(inputs, by_value=True))
    return follows_the_data and any(map(has_a_size, graph.all_nodes()))


def as_plain_tensors(graph: Graph) -> Graph:
    survey = _Survey(graph)
    _rewrite(graph.copy(), survey.arrays, survey.note_use)  # On a copy, only to learn how each array is used.
    result = graph.copy()
    _rewrite(result, survey.arrays, _replace_use)
    return result


def _rewrite(
    graph: Graph, arrays: dict[tuple[str, str], _Array], on_use: Callable[[Scope, Node, _Array], list[int]]
) -> None:
    retyping = Retyping(graph, on_use)

    def start(scope: Scope, function: str) -> dict[Slot, _Array]:
        made = {}
        for node in [node for node in scope.nodes.values() if node.op in _MAKERS]:
            dtype = tf.as_dtype(node.attr["dtype" if node.op == "TensorArrayV3" else "element_dtype"].type)
            made[node.name, 0] = arrays.setdefault((function, node.name), _Array(dtype))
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
        self.arrays: dict[tuple[str, str], _Array] = {}

    @cached_property
    def _imported(self) -> Any:
        with tf.Graph().as_default() as imported:
            tf.graph_util.import_graph_def(self._graph.to_proto(), name="")
        return shape_inference.infer_shape(imported, {})

    def note_use(self, scope: Scope, node: Node, array: _Array) -> list[int]:
        action = _USES[node.op][0]
        array.is_joined |= action == "join"
        if (stated := _stated_element_shape(scope, node)) is not None:
            array.element_shape = stated
        elif array.element_shape is None and node.op == "TensorArrayWriteV3" and not scope.in_function:
            rank = self._imported.get_tensor_by_name(data_inputs(node)[2]).shape.rank
            array.element_shape = None if rank is None else [None] * rank
        return [0] if action in ("write", "fill") else []


def _stated_element_shape(scope: Scope, node: Node) -> Shape:
    """The shape that a use states for the elements. It is the result's too if the loop that writes them never runs."""
    if node.op in ("TensorListStack", "TensorListGetItem", "TensorListConcatV2"):
        stated = scope.nodes.get(node_name(node.input[2 if node.op == "TensorListGetItem" else 1]))
        sizes = tf.make_ndarray(stated.attr["value"].tensor) if stated is not None and stated.op == "Const" else None
        return None if sizes is None or not sizes.ndim else [int(size) if size >= 0 else None for size in sizes]
    if node.op == "TensorArrayConcatV3":
        others = shape_of(node.attr["element_shape_except0"].shape)
        return None if others is None else [None, *others]
    return shape_of(node.attr["element_shape"].shape) if node.op == "TensorArrayGatherV3" else None


def _replace_maker(scope: Scope, node: Node, array: _Array) -> None:
    if node.op == "TensorListFromTensor":
        _splice(scope, node, tf.identity, [(node.input[0], array.dtype)])
        return

    def empty(size: Any) -> Any:
        # Shape inference takes a loop variable to keep the shape that it starts with, so the sizes go through two
        # operators that export as nothing: TensorFlow cannot see through the first, and tf2onnx does not fold
        # the second.
        sizes = tf.stack([size * (not array.is_joined), *array.first_sizes])
        hidden, _ = tf.identity_n([tf.raw_ops.Print(input=sizes, data=[], first_n=0), size])
        return tf.fill(hidden, tf.zeros((), array.dtype))

    size = node.input[0 if node.op == "TensorArrayV3" else 1]
    if node.op == "TensorArrayV3":
        _splice(scope, node, lambda size: tf.identity_n([size, empty(size)])[0].op, [(size, tf.int32)])
    else:
        _splice(scope, node, empty, [(size, tf.int32)])


def _replace_use(scope: Scope, node: Node, array: _Array) -> list[int]:
    action, positions = _USES[node.op]

    def widened(content: Any, sizes: Any) -> Any:
        if array.shape is None:
            return tf.broadcast_to(content, tf.concat([tf.shape(content)[:1], sizes], 0))
        # Sizes that are listed one by one show the rank, without which tf2onnx converts no loop.
        return tf.broadcast_to(content, [tf.shape(content)[0], *(sizes[axis] for axis in range(len(array.shape) - 1))])

    def write(content: Any, index: Any, element: Any) -> Any:
        if array.is_joined:
            return tf.concat([widened(content, tf.shape(element)[1:]), element], 0)
        content = widened(content, tf.shape(element))
        return tf.concat([content[:index], tf.expand_dims(element, 0), content[index + 1 :]], 0)

    formulas: dict[str, tuple[Callable[..., Any], list[tf.DType]]] = {
        "read": (tf.gather, [tf.int32]),
        "write": (write, [tf.int32, array.dtype]),
        "fill": (lambda _content, elements: tf.identity(elements), [array.dtype]),
        "size": (lambda content: tf.shape(content)[0], []),
        "join": (tf.identity, []),
        "stack": (tf.identity, []),
    }
    if array.is_joined and action not in ("write", "join"):
        raise ValueError(f"the TensorArray at {node.name} is both joined and used element by element")
    formula, types = formulas[action]
    _splice(
        scope,
        node,
        formula,
        [(node.input[at], dtype) for at, dtype in zip(positions, [array.dtype, *types], strict=True)],
    )
    return [0] if action in ("write", "fill") else []


def _splice(scope: Scope, node: Node, formula: Callable[..., Any], operands: list[tuple[str, tf.DType]]) -> None:
    """Replaces a node with the operators that `formula` makes. The last of them takes the node's name."""
    with tf.Graph().as_default() as sketch, tf.name_scope(f"{node.name}/retyped/"):
        placeholders = [tf.compat.v1.placeholder(dtype) for _, dtype in operands]
        formula(*placeholders)
    renamed = {tensor.op.name: reference for tensor, (reference, _) in zip(placeholders, operands, strict=True)}
    made = [added for added in sketch.as_graph_def().node if added.name not in renamed]
    made[-1].name = node.name
    for added in made:
        scope.nodes[added.name] = edited(added, [renamed.get(name, name) for name in added.input])
