"""The uses of a `TensorArray` as operations on a tensor with a row for each element. Unwritten rows hold zeros."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Shape


@dataclass
class TensorArray:
    """What is known of one array."""

    dtype: tf.DType
    grows: bool  # A write past its end makes it longer.
    element_shape: Shape = None
    is_joined: bool = False  # Its elements differ in length, so it holds them end to end.

    @property
    def shape(self) -> list[int | None] | None:
        return None if self.element_shape is None else [None] * (len(self.element_shape) + (not self.is_joined))

    @property
    def first_sizes(self) -> list[int]:
        """The sizes after the first axis, until something is written. One that is not stated is 1, to be broadcast."""
        return [size if isinstance(size, int) else 1 for size in (self.element_shape or [])[self.is_joined :]]


def _sizes(array: TensorArray, rows: Any, others: Any) -> Any:
    if array.shape is None:
        return tf.concat([[rows], others], 0)
    # Sizes that are listed one by one show the rank, without which tf2onnx converts no loop.
    return [rows, *(others[axis] for axis in range(len(array.shape) - 1))]


def _widened(array: TensorArray, content: Any, others: Any) -> Any:
    """The content with the sizes of the elements, which it lacks until the first write."""
    return tf.broadcast_to(content, _sizes(array, tf.shape(content)[0], others))


def _lengthened(array: TensorArray, content: Any, rows: Any) -> Any:
    """The content with at least so many rows."""
    missing = _sizes(array, tf.maximum(rows - tf.shape(content)[0], 0), tf.shape(content)[1:])
    return tf.concat([content, tf.fill(missing, tf.zeros((), array.dtype))], 0)


def _append(array: TensorArray, content: Any, element: Any) -> Any:
    rows = element if array.is_joined else tf.expand_dims(element, 0)
    return tf.concat([_widened(array, content, tf.shape(rows)[1:]), rows], 0)


def _write(array: TensorArray, content: Any, index: Any, element: Any) -> Any:
    if array.is_joined:
        return _append(array, content, element)
    content = _widened(array, content, tf.shape(element))
    content = _lengthened(array, content, index) if array.grows else content
    return tf.concat([content[:index], tf.expand_dims(element, 0), content[index + 1 :]], 0)


def _fill(array: TensorArray, content: Any, _indices: Any, elements: Any) -> Any:
    """Write the first rows."""
    if array.shape is None:  # The content then has no axes for the elements, and is only a length.
        return _lengthened(array, elements, tf.shape(content)[0])
    return tf.concat([elements, _widened(array, content[tf.shape(elements)[0] :], tf.shape(elements)[1:])], 0)


def _scatter(array: TensorArray, content: Any, indices: Any, elements: Any) -> Any:
    content = _widened(array, content, tf.shape(elements)[1:])
    if array.grows:
        content = _lengthened(array, content, tf.reduce_max(tf.concat([indices, [-1]], 0), 0) + 1)
    return tf.tensor_scatter_nd_update(content, tf.reshape(indices, [-1, 1]), elements)


# Each use, with what its operands hold after the content.
FORMULAS: dict[str, tuple[Callable[..., Any], list[str]]] = {
    "read": (lambda _, content, indices: tf.gather(content, indices), ["indices"]),
    "write": (_write, ["indices", "elements"]),
    "append": (_append, ["elements"]),
    "fill": (_fill, ["indices", "elements"]),
    "scatter": (_scatter, ["indices", "elements"]),
    "resize": (lambda array, content, rows: _lengthened(array, content, rows)[:rows], ["size"]),
    "size": (lambda _, content: tf.shape(content)[0], []),
    "join": (lambda _, content: tf.identity(content), []),
    "stack": (lambda _, content: tf.identity(content), []),
}
WRITES = {"append", "fill", "resize", "scatter", "write"}
