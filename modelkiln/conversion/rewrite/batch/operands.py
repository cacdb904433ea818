"""Operands that do not depend on the inputs, yet have a row for each example: initial states, a class token, masks.

Each is cut to its first row, which is then repeated or broadcast. Where its rows cannot be seen here,
validation finds out if they differ.
"""

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.rewrite.batch.tracker import BatchTracker, operands_of
from modelkiln.conversion.rewrite.operators import constant
from modelkiln.conversion.sources.interface import Array

_BROADCASTING = {"Add", "And", "Div", "Equal", "Greater", "Less", "Max", "Min", "Mul", "Or", "Sub", "Where"}
_RECURRENT = {"GRU", "LSTM", "RNN"}
_RECURRENT_BATCH_AXES = {4: 0, 5: 1, 6: 1}  # By input: the lengths, and the initial states.
_LOOPS = {"Loop", "Scan"}


def may_hold_the_batch(node: ir.Node, tracker: BatchTracker) -> bool:
    is_broadcast_already = node.op_type in _BROADCASTING and tracker.own_batch == 1
    if node.op_type not in {"Concat", *_BROADCASTING, *_RECURRENT, *_LOOPS} or is_broadcast_already:
        return False
    return any(
        tracker.is_fixed(value) and tracker.own_batch in (tracker.own_sizes(value) or ()) for value in node.inputs
    )


def free(node: ir.Node, tracker: BatchTracker) -> None:
    batched, batch = next((value, found) for value in operands_of(node) if (found := tracker.axis_of(value)))
    from_the_end = batch.index - len(tracker.own_sizes(batched) or ())
    if batch.size != tracker.own_batch or (
        node.op_type == "Concat" and node.attributes.get_int("axis") in (batch.index, from_the_end)
    ):
        return
    for position, value in enumerate(node.inputs):
        sizes = tracker.own_sizes(value) or ()
        if node.op_type in _RECURRENT:
            axis = _RECURRENT_BATCH_AXES.get(position, -1)
        else:
            axis = 0 if node.op_type in _LOOPS else len(sizes) + from_the_end
        if value is None or not tracker.is_fixed(value) or not 0 <= axis < len(sizes) or sizes[axis] != batch.size:
            continue
        known = constant(value)
        is_a_weight = known is not None and not _repeats_along(known, axis)  # Whose size equals the batch by chance.
        if is_a_weight or (node.op_type in _LOOPS and (len(sizes) < 2 or _is_invariant(node, position))):
            continue
        freed = tracker.add_before(node, "Slice", value, [0], [1], [axis]) if batch.size > 1 else value
        if node.op_type not in _BROADCASTING:
            freed = tracker.add_before(
                node, "Expand", freed, tracker.with_batch_at(node, [1] * len(sizes), axis, batched, batch.index)
            )
        node.replace_input_with(position, freed)
    if node.op_type in _LOOPS and batch.size > 1:
        _free_inside(node.attributes["body"].as_graph(), tracker)


def _free_inside(body: ir.Graph, tracker: BatchTracker) -> None:
    """Shapes are not followed into a loop, so only constants that plainly repeat one row are cut."""
    for node in list(body.all_nodes()):
        for position, value in enumerate(node.inputs if node.op_type in _BROADCASTING else ()):
            rows = constant(value)
            has_rows = rows is not None and rows.ndim > 1 and len(rows) == tracker.own_batch
            is_repeated = rows is not None and has_rows and _repeats_along(rows, 0)
            if value is not None and is_repeated:
                node.replace_input_with(position, tracker.add_before(node, "Slice", value, [0], [1], [0]))


def _is_invariant(loop: ir.Node, position: int) -> bool:
    """Weights are handed round a loop unchanged, unlike its state."""
    if loop.op_type != "Loop":
        return False
    body = loop.attributes["body"].as_graph()
    result: ir.Value | None = body.outputs[position - 1]
    while result is not None and (step := result.producer()) and step.op_type == "Identity":
        result = step.inputs[0]
    return result is body.inputs[position]


def _repeats_along(array: Array, axis: int) -> bool:
    return bool(np.all(array == array.take([0], axis)))
