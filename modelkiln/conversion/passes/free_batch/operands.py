"""Operands that lack the batch, yet have a row for each example: initial states, a class token, masks.

Each is cut to its first example's rows, which are then repeated or broadcast. Where its rows cannot be seen here,
validation finds out if they differ.
"""

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.batch_axes import BatchAxis
from modelkiln.conversion.core.operators import RECURRENT, constant, operands_of
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.passes.free_batch.tracker import BatchTracker

_BROADCASTING = {
    *("Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "MatMul", "Max", "Mean", "Min"),
    *("Mod", "Mul", "Or", "Pow", "PRelu", "Sub", "Sum", "Where", "Xor"),
}
_SAME_SHAPES = {"Concat", "GatherElements", "GridSample", "ScatterElements"}
_RECURRENT_BATCH_AXES = {4: 0, 5: 1, 6: 1}  # By input: the lengths, and the initial states.
_LOOPS = {"Loop", "Scan"}
OPERATORS = {"Gemm", *_BROADCASTING, *_SAME_SHAPES, *RECURRENT, *_LOOPS}


def free(node: ir.Node, tracker: BatchTracker) -> None:
    batched, batch = next(((value, at) for value in operands_of(node) if (at := tracker.axis_of(value))), (None, None))
    if batch is None:
        return
    from_the_end = batch.index - len(tracker.own.sizes(batched) or ())
    works_along_it = node.op_type in _SAME_SHAPES and node.attributes.get_int("axis") in (batch.index, from_the_end)
    if works_along_it or (node.op_type == "MatMul" and from_the_end >= -2):
        return
    for position, value in enumerate(node.inputs):
        sizes = tracker.own.sizes(value) or ()
        axis = _batch_axis_in(node, position, len(sizes) + from_the_end)
        if value is None or tracker.axis_of(value) or not 0 <= axis < len(sizes) or sizes[axis] != batch.size:
            continue
        known = constant(value)
        if known is not None and not _repeats_for_each_example(known, axis, batch, tracker.own_batch):
            continue  # A weight whose size equals the batch by chance.
        if node.op_type in _LOOPS and (len(sizes) < 2 or _is_invariant(node, position)):
            continue
        node.replace_input_with(position, _for_any_batch(node, value, axis, batch, tracker))
    if node.op_type in _LOOPS and batch.size > 1:
        _free_inside(node.attributes["body"].as_graph(), tracker)


def _batch_axis_in(node: ir.Node, position: int, aligned: int) -> int:
    """Where an operand would have the batch, or -1. `aligned` is where broadcasting puts it."""
    if node.op_type in RECURRENT:
        return _RECURRENT_BATCH_AXES.get(position, -1)
    if node.op_type == "Gemm":
        return aligned if position == 2 else -1
    return 0 if node.op_type in _LOOPS else aligned


def _for_any_batch(node: ir.Node, value: ir.Value, axis: int, batch: BatchAxis, tracker: BatchTracker) -> ir.Value:
    rank, own_batch = len(tracker.own.sizes(value) or ()), tracker.own_batch
    if batch.size == own_batch:
        one = tracker.add_before(node, "Slice", value, [0], [1], [axis]) if own_batch > 1 else value
        if node.op_type in (*_BROADCASTING, "Gemm"):
            return one
        return tracker.add_before(node, "Expand", one, tracker.with_batch_at(node, rank, axis))
    # The batch is merged with another axis, so each new row is looked up among the first example's.
    rows = np.arange(batch.size).reshape(batch.outside, own_batch, -1)[:, :1]
    repeated = tracker.add_before(node, "Expand", rows, tracker.with_batch_at(node, 3, 1))
    return tracker.add_before(node, "Gather", value, tracker.add_before(node, "Reshape", repeated, [-1]), axis=axis)


def _free_inside(body: ir.Graph, tracker: BatchTracker) -> None:
    """Cut the batch out of a loop's constants.

    Shapes are not followed into a loop, so only constants that plainly repeat one row are cut.
    """
    whole = BatchAxis(0, tracker.own_batch)
    for node in list(body.all_nodes()):
        for position, value in enumerate(node.inputs if node.op_type in _BROADCASTING - {"MatMul"} else ()):
            rows = constant(value)
            if value is None or rows is None or rows.ndim < 2 or len(rows) != tracker.own_batch:
                continue
            if _repeats_for_each_example(rows, 0, whole, tracker.own_batch):
                node.replace_input_with(position, tracker.editor.constant(rows[:1]))


def _is_invariant(loop: ir.Node, position: int) -> bool:
    """Whether a loop hands this input round unchanged, as it does its weights and not its state."""
    if loop.op_type != "Loop":
        return False
    body = loop.attributes["body"].as_graph()
    result: ir.Value | None = body.outputs[position - 1]
    while result is not None and (step := result.producer()) and step.op_type == "Identity":
        result = step.inputs[0]
    return result is body.inputs[position]


def _repeats_for_each_example(array: Array, axis: int, batch: BatchAxis, own_batch: int) -> bool:
    by_example = np.moveaxis(array, axis, 0).reshape(batch.outside, own_batch, -1)
    if array.dtype.kind == "i" and own_batch > 1:  # Row numbers, which the lookup that uses them counts afresh.
        steps = np.diff(by_example, axis=1)
        return bool(np.all(steps == steps[:, :1]))
    return bool(np.all(by_example == by_example[:, :1]))
