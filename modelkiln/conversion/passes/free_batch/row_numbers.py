"""Lookups whose indices count the examples, as `x[arange(batch), …]` does. Transformers build their masks so."""

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.passes.free_batch.tracker import BatchTracker

OPERATORS = {"Gather", "GatherND", "ScatterND"}


def free(node: ir.Node, tracker: BatchTracker) -> None:
    """Takes each row of the indices to be meant for its own example."""
    data, indices = node.inputs[:2]
    batch, sizes, own_batch = tracker.axis_of(data), tracker.own.whole_sizes(indices), tracker.own_batch
    has_coordinates = node.op_type != "Gather"
    if indices is None or batch is None or not sizes or len(sizes) <= has_coordinates or sizes[0] != own_batch:
        return
    along = (node.attributes.get_int("axis") or 0) % len(tracker.own.sizes(data) or (0,))
    inside = batch.size // own_batch
    if along != batch.index or batch.outside > 1 or node.attributes.get_int("batch_dims"):
        return
    if (inside > 1 and tracker.has_other_free_sizes) or (sizes == (1,) and inside > 1):
        return

    if not tracker.axis_of(indices) and own_batch > 1:
        indices = tracker.add_before(node, "Slice", indices, [0], [1], [0])
    indices = tracker.add_before(node, "Cast", indices, to=ir.DataType.INT64)
    count = tracker.add_before(node, "Reshape", tracker.with_batch_at(node, 1, 0), [])
    rows = tracker.add_before(node, "Range", np.array(0), count, np.array(1))
    starts = tracker.add_before(
        node, "Mul", tracker.add_before(node, "Reshape", rows, [-1, *[1] * (len(sizes) - 1)]), [inside]
    )
    counted = tracker.add_before(node, "Add", tracker.add_before(node, "Mod", indices, [inside]), starts)
    if has_coordinates:
        counted = tracker.add_before(node, "Where", np.arange(sizes[-1]) == 0, counted, indices)
    node.replace_input_with(1, counted)
