"""Say what each write leaves in its variable, as a formula of the value before."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node

Formula = Callable[..., Any]
_SCATTERS = {"Update": tf.tensor_scatter_nd_update, "Add": tf.tensor_scatter_nd_add, "Sub": tf.tensor_scatter_nd_sub}
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def formula_of(write: Node, dtype: int) -> tuple[Formula, list[int]] | None:
    """The formula, which takes the old value and the node's other inputs, and the types of those. None if unknown."""
    kind = write.op.removeprefix("Resource").removesuffix("VariableOp")
    if kind == "Assign":
        return lambda _old, value: value, [dtype]
    if kind in ("AssignAdd", "AssignSub"):
        return tf.add if kind == "AssignAdd" else tf.subtract, [dtype]
    if kind == "StridedSliceAssign":
        masks = {name: write.attr[name].i for name in _MASKS}
        return partial(_with_slice, masks), [*[write.attr["Index"].type] * 3, dtype]
    if scatter := _SCATTERS.get(kind.removeprefix("Scatter").removeprefix("Nd")):
        formula = scatter if kind.startswith("ScatterNd") else partial(_with_rows, scatter)
        return formula, [write.attr["Tindices"].type, dtype]
    return None


def _with_rows(scatter: Formula, old: Any, indices: Any, updates: Any) -> Any:
    """The indices may have any rank, and one number may stand for all the updates."""
    rows = tf.reshape(indices, [-1])
    updates = tf.broadcast_to(updates, tf.shape(tf.gather(old, indices)))
    return scatter(old, tf.expand_dims(rows, 1), tf.reshape(updates, tf.shape(tf.gather(old, rows))))


def _with_slice(masks: dict[str, int], old: Any, begin: Any, end: Any, strides: Any, value: Any) -> Any:
    """The same slice of the elements' own numbers says where each new element goes."""
    numbers = tf.reshape(tf.range(tf.size(old)), tf.shape(old))
    places = tf.raw_ops.StridedSlice(input=numbers, begin=begin, end=end, strides=strides, **masks)
    elements = tf.reshape(tf.broadcast_to(value, tf.shape(places)), [-1])
    flat = tf.tensor_scatter_nd_update(tf.reshape(old, [-1]), tf.reshape(places, [-1, 1]), elements)
    return tf.reshape(flat, tf.shape(old))
