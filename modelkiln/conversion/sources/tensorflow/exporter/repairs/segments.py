"""Reductions by segment. tf2onnx gives an empty segment infinity or NaN, and counts a negative id from the end."""

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs


@repairs("UnsortedSegmentSum", "UnsortedSegmentProd", "UnsortedSegmentMax", "UnsortedSegmentMin")
def unsorted(site: Site) -> None:
    """Convert an unsorted reduction. TensorFlow drops rows with a negative id, so they go to a spare segment."""
    values, ids, count = site.inputs
    known, dtype, shape = site.constant(ids), site.dtype(values), site.shape(site.node.output[0])
    if known is not None and known.min(initial=0) >= 0:
        result = site.stock_op(site.operator, values, ids, count, shape=shape)
    else:
        wide_ids, spare = (
            site.cast(ids, np.int64),
            site.op("Reshape", site.cast(count, np.int64), np.zeros(0, np.int64)),
        )
        moved = site.op("Where", site.op("Less", wide_ids, np.int64(0)), spare, wide_ids)
        site.graph.copy_shape(ids, moved)
        with_spare = site.op("Add", spare, np.int64(1))
        result = site.stock_op(site.operator, values, moved, with_spare, shape=shape and [-1, *shape[1:]])
        result = site.op("Slice", result, np.array([0]), np.array([-1]), np.array([0]))
    if dtype.kind == "f" and site.operator.endswith(("Max", "Min")):
        extreme = site.operator[-3:]
        result = site.op(extreme, result, site.number(np.finfo(dtype).min if extreme == "Max" else np.finfo(dtype).max))
    site.becomes(result)


@repairs("SegmentMax", "SegmentMin", "SegmentMean", "SparseSegmentMean", "SparseSegmentSqrtN")
def sorted_with_gaps(site: Site) -> None:
    """Convert a sorted reduction, whose result is 0 for an id that is skipped."""
    values, ids = site.inputs[0], site.cast(site.inputs[-1], np.int64)
    result = site.stock_op(site.operator, *site.inputs, shape=site.shape(site.node.output[0]))
    count = site.op("Gather", site.op("Shape", result), np.array([0]))
    ones = site.op("Expand", np.int64(1), site.op("Shape", ids))
    is_used = site.cast(site.op("ScatterElements", site.op("Expand", np.int64(0), count), ids, ones), bool)
    if (rank := site.rank(values)) > 1:
        is_used = site.with_axes("Unsqueeze", is_used, range(1, rank))
    site.becomes(site.op("Where", is_used, result, site.number(0)))
