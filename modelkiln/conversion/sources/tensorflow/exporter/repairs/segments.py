"""Reductions by segment. tf2onnx gives an empty segment infinity or NaN, and counts a negative id from the end."""

import numpy as np
import onnx

from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import SCATTER_SUMS_SINCE, Operand, Site, repairs


@repairs("UnsortedSegmentSum", "UnsortedSegmentProd", "UnsortedSegmentMax", "UnsortedSegmentMin")
def unsorted(site: Site) -> None:
    """Convert an unsorted reduction. TensorFlow drops rows with a negative id, so they go to a spare segment.

    That always gets a row of zeros, since tf2onnx's graph fails where there is no row at all.
    """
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
        moved = site.op("Concat", moved, site.with_axes("Unsqueeze", spare, [0]), axis=0)
        site.graph.set_shape(moved, [-1] * site.rank(ids))
        values = _with_a_row_of_zeros(site, values)
        with_spare = site.op("Add", spare, np.int64(1))
        result = site.stock_op(site.operator, values, moved, with_spare, shape=shape and [-1, *shape[1:]])
        result = site.op("Slice", result, np.array([0]), np.array([-1]), np.array([0]))
    if dtype.kind == "f" and site.operator.endswith(("Max", "Min")):
        extreme = site.operator[-3:]
        result = site.op(extreme, result, site.number(np.finfo(dtype).min if extreme == "Max" else np.finfo(dtype).max))
    site.becomes(result)


def _with_a_row_of_zeros(site: Site, values: str) -> str:
    others = site.op("Slice", site.op("Shape", values), np.array([1]), np.array([2**31 - 1]))
    row = site.op("Expand", site.number(0), site.op("Concat", np.array([1]), others, axis=0))
    longer, shape = site.op("Concat", values, row, axis=0), site.shape(values)
    site.graph.set_dtype(longer, site.graph.get_dtype(values))
    site.graph.set_shape(longer, shape and [-1, *shape[1:]])
    return longer


@repairs("SegmentMean", "SegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN", "SparseSegmentSum")
def sorted_sum(site: Site) -> None:
    """Convert a sorted sum or mean to a scatter. tf2onnx's form needs Unique, which TensorRT lacks."""
    op, (values, *indices, ids), dtype = site.op, site.inputs, site.dtype(site.inputs[0])
    if site.opset < SCATTER_SUMS_SINCE or dtype not in (np.float32, np.float64, np.int32, np.int64):
        (sorted_without_gaps if site.operator.endswith("Sum") else sorted_with_gaps)(site)
        return
    rows, ids = op("Gather", values, *indices) if indices else values, site.cast(ids, np.int64)
    count = op("Add", op("Gather", op("Concat", np.array([-1]), ids, axis=0), np.array([-1])), np.int64(1))
    others = op("Slice", op("Shape", values), np.array([1]), np.array([2**31 - 1]))
    if site.shape(values) is not None:
        as_a_column: Operand = np.array([-1] + [1] * (site.rank(values) - 1))
    else:
        as_a_column = op("Concat", np.array([-1]), op("Expand", np.int64(1), op("Shape", others)), axis=0)
    zeros = op("Expand", site.number(0), op("Concat", count, others, axis=0))
    places = op("Expand", op("Reshape", ids, as_a_column), op("Shape", rows))
    result = op("ScatterElements", zeros, places, rows, reduction="add")
    if not site.operator.endswith("Sum"):
        ones = op("Expand", site.number(1), op("Shape", ids))
        sizes = op("ScatterElements", op("Expand", site.number(0), count), ids, ones, reduction="add")
        sizes = op("Reshape", op("Max", sizes, site.number(1)), as_a_column)
        result = op("Div", result, op("Sqrt", sizes) if site.operator.endswith("SqrtN") else sizes)
    site.becomes(result)


@repairs("SegmentProd")
def sorted_without_gaps(site: Site) -> None:
    """Convert a sorted reduction that is right for an id that is skipped."""
    site.becomes(_sorted(site))


def _sorted(site: Site) -> str:
    """tf2onnx's reduction, given one more segment with a row of zeros, so that it never has no row at all."""
    op, (values, *indices, ids), shape = site.op, site.inputs, site.shape(site.node.output[0])
    if min(site.shape(ids) or [-1]) > 0:
        return site.stock_op(site.operator, *site.inputs, shape=shape)

    def followed_by(vector: str, last: str) -> str:
        longer = op("Concat", site.cast(vector, np.int64), last, axis=0)
        site.graph.set_dtype(longer, onnx.TensorProto.INT64)
        site.graph.set_shape(longer, [-1])
        return longer

    highest = op("Gather", op("Concat", np.array([-1]), site.cast(ids, np.int64), axis=0), np.array([-1]))
    rows = [followed_by(each, op("Gather", op("Shape", values), np.array([0]))) for each in indices]
    operands = _with_a_row_of_zeros(site, values), *rows, followed_by(ids, op("Add", highest, np.int64(1)))
    result = site.stock_op(site.operator, *operands, shape=shape and [-1, *shape[1:]])
    return op("Slice", result, np.array([0]), np.array([-1]), np.array([0]))


@repairs("SegmentMax", "SegmentMin")
def sorted_with_gaps(site: Site) -> None:
    """Convert a sorted reduction, whose result is 0 for an id that is skipped."""
    values, ids = site.inputs[0], site.cast(site.inputs[-1], np.int64)
    result = _sorted(site)
    count = site.op("Gather", site.op("Shape", result), np.array([0]))
    ones = site.op("Expand", np.int64(1), site.op("Shape", ids))
    is_used = site.cast(site.op("ScatterElements", site.op("Expand", np.int64(0), count), ids, ones), bool)
    if (rank := site.rank(values)) > 1:
        is_used = site.with_axes("Unsqueeze", is_used, range(1, rank))
    site.becomes(site.op("Where", is_used, result, site.number(0)))
