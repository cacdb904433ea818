"""Operators that are told a shape or a range, and have the batch in it."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.batch_axes import BatchAxis
from modelkiln.conversion.core.operators import input_at
from modelkiln.conversion.passes.free_batch.tracker import BatchTracker

POSITION = {"Reshape": 1, "Expand": 1, "Resize": 3, "Slice": 2}
_COPY, _INFER = 0, -1  # What these sizes mean to Reshape.
_TO_THE_END = 2**31 - 1

# Given the axes where a reshape could put the batch, most likely first, picks one.
Choose = Callable[[ir.Node, list[int]], int]


def free(node: ir.Node, tracker: BatchTracker, choose: Choose) -> None:
    data, told = node.inputs[0], input_at(node, POSITION[node.op_type])
    given = tracker.own.content(told)
    if told is None or given is None or not np.array_equal(given, tracker.probe.content(told)):  # type: ignore[arg-type]
        return  # It follows the batch already.
    batch, before = tracker.axis_of(data), tracker.own.sizes(data)
    target: list[int] = given.tolist()
    if node.op_type == "Reshape":
        freed = _for_reshape(node, told, target, tracker, choose)
    elif batch is None or before is None:
        return
    elif node.op_type == "Slice":
        freed = _for_slice(node, told, target, batch, len(before), tracker)
    else:
        position = batch.index + len(target) - len(before)
        if position < 0 or position >= len(target) or target[position] != batch.size:
            return
        freed = tracker.scaled_with_the_batch(node, told, position)
    node.replace_input_with(POSITION[node.op_type], freed or told)


def _for_reshape(
    node: ir.Node, told: ir.Value, target: list[int], tracker: BatchTracker, choose: Choose
) -> ir.Value | None:
    data = node.inputs[0]
    batch, before, after = (
        tracker.axis_of(data),
        tracker.own.whole_sizes(data),
        tracker.own.whole_sizes(node.outputs[0]),
    )
    if before is None or after is None:
        # Where shapes are not known, as after a loop, a target that begins with the batch size most likely means it.
        is_likely = not tracker.is_fixed(data) and tracker.is_fixed(told) and target[:1] == [tracker.own_batch]
        return tracker.editor.constant([_COPY if _INFER in target else _INFER, *target[1:]]) if is_likely else None
    if batch is None or 0 in after:
        return None
    axes = _axes_holding(math.prod(before[: batch.index]) * batch.outside, tracker.own_batch, after)
    if not axes:
        return None
    axis = choose(node, axes)
    if target[axis] in (_COPY, _INFER):
        return None
    if tracker.is_fixed(told):
        if (axis, after[axis]) == (batch.index, batch.size) and not node.attributes.get_int("allowzero", 0):
            return tracker.editor.constant([_COPY if at == axis else size for at, size in enumerate(target)])
        if _INFER not in target or not tracker.has_other_free_sizes:
            return tracker.editor.constant([_INFER if at == axis else size for at, size in enumerate(after)])
    return tracker.scaled_with_the_batch(node, told, axis)


def _axes_holding(outside: int, batch: int, shape: tuple[int, ...]) -> list[int]:
    """The axes of `shape` that could span the batch, when the axes outside the batch have `outside` steps in all."""
    spanning = [
        axis
        for axis in range(len(shape))
        if outside % math.prod(shape[:axis]) == 0 and math.prod(shape[: axis + 1]) % (outside * batch) == 0
    ]
    # A batch of one fits in several places. It most likely begins an axis, unless that is the features' own.
    beginning = [axis for axis in spanning if math.prod(shape[:axis]) == outside]
    likely = [axis for axis in beginning if shape[axis] == batch or axis < len(shape) - 1]
    return list(dict.fromkeys([*likely, *spanning]))


def _for_slice(
    node: ir.Node, told: ir.Value, ends: list[int], batch: BatchAxis, rank: int, tracker: BatchTracker
) -> ir.Value | None:
    """A slice that takes every row takes them all at any batch size."""
    starts, axes = tracker.own.content(node.inputs[1]), tracker.own.content(input_at(node, 3))
    along = [axis % rank for axis in (range(len(ends)) if axes is None else axes.tolist())]
    if starts is None or batch.index not in along:
        return None
    position = along.index(batch.index)
    if starts[position] != 0 or not batch.size <= ends[position] < _TO_THE_END:
        return None
    is_batch = np.arange(len(ends)) == position
    return tracker.add_before(node, "Where", is_batch, np.array(_TO_THE_END, starts.dtype), told)
