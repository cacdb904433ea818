"""Operators whose constant target shape holds the batch."""

import math

import onnx_ir as ir

from modelkiln.conversion.rewrite.batch.tracker import BatchAxis, BatchTracker, Sizes
from modelkiln.conversion.rewrite.operators import constant

TARGET_INPUT = {"Reshape": 1, "Expand": 1, "Resize": 3}
_COPY, _INFER = 0, -1  # What these sizes mean to Reshape.


def target_of(node: ir.Node) -> ir.Value | None:
    return next(iter(node.inputs[TARGET_INPUT[node.op_type] :]), None)


def free(node: ir.Node, tracker: BatchTracker) -> None:
    data, given = node.inputs[0], constant(target_of(node))
    batch, before, after = tracker.axis_of(data), tracker.own_sizes(data), tracker.own_sizes(node.outputs[0])
    if data is None or given is None or not (batch and before and after):
        return
    target: list[int] = given.tolist()
    if node.op_type == "Reshape":
        freed = tracker.integers(_reshape_target(node, target, batch, before, after, tracker))
    elif node.op_type == "Expand":  # A size of 1 leaves an axis as it is.
        freed = tracker.integers(
            [1 if at - len(target) == batch.index - len(before) else size for at, size in enumerate(target)]
        )
    elif len(target) == len(before):
        freed = tracker.with_batch_at(node, target, batch.index, data, batch.index)
    else:
        return
    node.replace_input_with(TARGET_INPUT[node.op_type], freed)


def free_unfollowed(reshape: ir.Node, tracker: BatchTracker) -> None:
    """Where shapes are not known, as after a loop, a target that begins with the batch size most likely means it."""
    data, given = reshape.inputs[0], constant(target_of(reshape))
    if tracker.is_fixed(data) or tracker.own_sizes(data) is not None or given is None:
        return
    target: list[int] = given.tolist()
    if target[:1] == [tracker.own_batch]:
        reshape.replace_input_with(1, tracker.integers([_COPY if _INFER in target else _INFER, *target[1:]]))


def _reshape_target(
    reshape: ir.Node, target: list[int], batch: BatchAxis, before: Sizes, after: Sizes, tracker: BatchTracker
) -> list[int]:
    outside = math.prod(before[: batch.index]) * tracker.outside_batch.get(batch.size, 1)
    axis = _axis_holding(outside, tracker.own_batch, after)
    if axis is None:
        return target
    if after[axis] > tracker.own_batch:
        tracker.outside_batch[after[axis]] = outside // math.prod(after[:axis])
    if target[axis] == _INFER:
        return target
    if (axis, after[axis]) == (batch.index, batch.size) and not reshape.attributes.get_int("allowzero", 0):
        return [_COPY if at == axis else size for at, size in enumerate(target)]
    return [_INFER if at == axis else size for at, size in enumerate(after)]


def _axis_holding(outside: int, batch: int, shape: Sizes) -> int | None:
    """The axis of `shape` that spans the batch, when the axes outside the batch have `outside` steps in all."""
    spanning = [
        axis
        for axis in range(len(shape))
        if outside % math.prod(shape[:axis]) == 0 and math.prod(shape[: axis + 1]) % (outside * batch) == 0
    ]
    # A batch of one fits in several places. It most likely begins an axis, unless that is the features' own.
    beginning = [axis for axis in spanning if math.prod(shape[:axis]) == outside]
    likely = [axis for axis in beginning if shape[axis] == batch or axis < len(shape) - 1]
    return next(iter(likely or spanning), None)
