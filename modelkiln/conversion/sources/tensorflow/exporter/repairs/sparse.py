"""Sparse tensors, as feature columns make them: indices with a row for each entry, values, and a dense shape.

tf2onnx lacks some of these operators. The others need Unique and Compress, which TensorRT lacks, or fail on no entries.
"""

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.ranks import coordinates, flat_positions, numbered
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import SCATTER_SUMS_SINCE, Site, repairs

_FIRST, _FLAT = np.array([0]), np.array([-1])


@repairs("SparseToDense")
def to_dense(site: Site) -> None:
    op, (indices, shape, values, default) = site.op, site.inputs
    shape = site.cast(shape, np.int64)
    places = site.cast(indices, np.int64)
    if site.shape(indices) is not None and site.rank(indices) < 2:
        places = op("Reshape", places, np.array([-1, 1]))
    values = op("Expand", values, op("Gather", op("Shape", places), _FIRST))
    site.becomes(op("ScatterND", op("Expand", default, shape), places, values))


@repairs("SparseReshape")
def reshape(site: Site) -> None:
    op, (indices, shape, wanted) = site.op, site.inputs
    is_open = op("Less", wanted, np.int64(0))
    others = op("ReduceProd", op("Where", is_open, np.int64(1), wanted), keepdims=0)
    divisor = op("Where", op("Equal", others, np.int64(0)), np.int64(1), others)
    wanted = op("Where", is_open, op("Div", op("ReduceProd", shape, keepdims=0), divisor), wanted)
    site.becomes(coordinates(site, flat_positions(site, indices, shape), wanted), wanted)


@repairs("SparseReorder")
def reorder(site: Site) -> None:
    indices, values, shape = site.inputs
    order = _rising_order(site, flat_positions(site, indices, shape))
    site.becomes(site.op("Gather", indices, order), site.op("Gather", values, order))


@repairs("SparseFillEmptyRows")
def fill_empty_rows(site: Site) -> None:
    op, (indices, values, shape, default) = site.op, site.inputs
    rows = op("Gather", indices, np.int64(0), axis=1)
    every_row = op("Expand", np.int32(1), op("Gather", shape, _FIRST))
    is_empty = site.cast(op("ScatterElements", every_row, rows, op("Expand", np.int32(0), op("Shape", rows))), bool)
    empty_rows = op("Reshape", op("NonZero", is_empty), _FLAT)
    is_first_axis = site.cast(op("Equal", numbered(site, shape), np.int64(0)), np.int64)
    indices = op("Concat", indices, op("Mul", site.with_axes("Unsqueeze", empty_rows, [1]), is_first_axis), axis=0)
    values = op("Concat", values, op("Expand", default, op("Shape", empty_rows)), axis=0)
    order = _rising_order(site, op("Concat", rows, empty_rows, axis=0))
    new_places = op("Slice", op("ScatterElements", order, order, numbered(site, order)), _FIRST, op("Shape", rows))
    site.becomes(op("Gather", indices, order), op("Gather", values, order), is_empty, new_places)


@repairs("SparseSlice")
def cut(site: Site) -> None:
    op, (indices, values, shape, start, size) = site.op, site.inputs
    moved, room = op("Sub", indices, start), op("Sub", shape, start)
    room = op("Where", op("Less", room, np.int64(0)), np.int64(0), room)
    size = op("Where", op("Less", size, room), size, room)
    is_outside = op("Or", op("Less", moved, np.int64(0)), op("Not", op("Less", moved, size)))
    faults = site.with_axes("ReduceSum", site.cast(is_outside, np.int32), [1], keepdims=0)
    kept = op("Reshape", op("NonZero", op("Equal", faults, np.int32(0))), _FLAT)
    site.becomes(op("Gather", moved, kept), op("Gather", values, kept), size)


@repairs("SparseTensorDenseMatMul")
def product(site: Site) -> None:
    """Convert a product with a dense matrix, as the sum of that one's rows for each entry."""
    if site.opset < SCATTER_SUMS_SINCE:
        raise ValueError(f"summing the products needs opset {SCATTER_SUMS_SINCE}")
    op, (indices, values, shape, dense) = site.op, site.inputs
    kept = int(site.attribute("adjoint_a"))
    dense = op("Transpose", dense, perm=[1, 0]) if site.attribute("adjoint_b") else dense
    indices = site.cast(indices, np.int64)
    picked = op("Gather", dense, op("Gather", indices, np.int64(1 - kept), axis=1))
    terms = op("Mul", picked, site.with_axes("Unsqueeze", values, [1]))
    rows = op("Expand", op("Gather", indices, np.array([kept]), axis=1), op("Shape", terms))
    sizes = op("Concat", op("Gather", shape, np.array([kept])), op("Gather", op("Shape", dense), np.array([1])), axis=0)
    zeros = op("Expand", np.zeros((), site.dtype(values)), sizes)
    site.becomes(op("ScatterElements", zeros, rows, terms, reduction="add"))


def _rising_order(site: Site, keys: str) -> str:
    """The positions that sort a vector. Equal keys keep their order."""
    # A last key is added and dropped again, since ONNX Runtime cannot sort nothing.
    keys = site.op("Concat", keys, np.array([np.iinfo(np.int64).max]), axis=0)
    ranking = site.graph.make_node(
        "TopK", [keys, site.op("Shape", keys)], {"largest": 0}, output_count=2, op_name_scope=site.node.name
    )
    return site.op("Slice", ranking.output[1], _FIRST, _FLAT)
