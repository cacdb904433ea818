"""Choosing between tensors, and between positions."""

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import SCATTER_SUMS_SINCE, Operand, Site, repairs


@repairs("Select", "SelectV2")
def select(site: Site) -> None:
    """Convert Select to Where.

    tf2onnx multiplies by masks and adds, so a NaN or infinity on the side not chosen spoils the result.
    """
    condition, first, second = site.inputs
    if site.operator == "Select" and site.shape(condition) is not None and site.rank(condition) == 1:
        rank = site.rank(first if site.shape(first) is not None else second)
        condition = site.with_axes("Unsqueeze", condition, range(1, rank)) if rank > 1 else condition  # It picks rows.
    site.becomes(site.where(condition, first, second, site.dtype(first)))


@repairs("OneHot")
def one_hot(site: Site) -> None:
    """ONNX's own counts a negative index from the end, where TensorFlow gives a row with nothing on."""
    indices, depth, on, off = site.inputs
    axis = site.attribute("axis")
    if (size := site.constant(depth)) is not None:
        positions: Operand = np.arange(int(size), dtype=np.int64)
    else:
        positions = site.op("Range", np.int64(0), site.cast(depth, np.int64), np.int64(1))
    if axis >= 0:
        positions = site.op("Reshape", positions, np.array([-1] + [1] * (site.rank(indices) - axis), np.int64))
    hits = site.op("Equal", site.with_axes("Unsqueeze", site.cast(indices, np.int64), [axis]), positions)
    site.becomes(site.where(hits, on, off, site.dtype(on)))


@repairs("ScatterNd")
def scatter(site: Site) -> None:
    """Convert ScatterNd. TensorFlow sums the updates for an index that repeats; tf2onnx keeps the last."""
    indices, updates, shape = site.inputs
    if site.opset < SCATTER_SUMS_SINCE:
        known = site.constant(indices)
        if known is None or len(np.unique(known.reshape(-1, known.shape[-1]), axis=0)) < known[..., 0].size:
            raise ValueError(f"summing the updates for a repeated index needs opset {SCATTER_SUMS_SINCE}")
        site.as_stock()
        return
    zeros = site.op("Expand", np.zeros((), site.dtype(updates)), site.cast(shape, np.int64))
    site.becomes(site.op("ScatterND", zeros, site.cast(indices, np.int64), updates, reduction="add"))


@repairs("UpperBound", "LowerBound")
def search_sorted(site: Site) -> None:
    bounds, values = site.with_axes("Unsqueeze", site.inputs[0], [1]), site.with_axes("Unsqueeze", site.inputs[1], [2])
    is_upper = site.operator == "UpperBound"
    _count(site, site.op("Not", site.op("Greater", bounds, values)) if is_upper else site.op("Less", bounds, values))


@repairs("Bucketize")
def bucketize(site: Site) -> None:
    values = site.with_axes("Unsqueeze", site.cast(site.inputs[0], np.float32), [-1])
    _count(site, site.op("Not", site.op("Less", values, np.array(site.attribute("boundaries"), np.float32))))


def _count(site: Site, flags: str) -> None:
    site.becomes(site.with_axes("ReduceSum", site.cast(flags, site.dtype(site.node.output[0])), [-1], keepdims=0))
