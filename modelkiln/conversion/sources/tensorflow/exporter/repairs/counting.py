"""Counts of integers, as the encoding layers make them. tf2onnx has no weights, and needs Unique and Compress."""

from typing import Any

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import SCATTER_SUMS_SINCE, Operand, Site, repairs
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, Scope
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, edited
from modelkiln.conversion.sources.tensorflow.graph.structure.splicing import constant_in, rewrite_each, source_of

_MOST_COMPARISONS = 2**18  # For one row. Comparing each id with each bin suits TensorRT-RTX, but takes memory.
_USUAL_LENGTH = 256


def fix_bin_counts(graph: Graph) -> None:
    """Show that the number of bins is constant where `bincount` clamps it to one number from both sides."""

    def fix(scope: Scope, count: Node) -> None:
        size = source_of(scope, count.input[1])
        if size is None or size.op != "Minimum":
            return
        raised = source_of(scope, size.input[1])
        if raised is None or raised.op != "Maximum":
            return
        most, least = constant_in(scope, size.input[0]), constant_in(scope, raised.input[0])
        if most is not None and least is not None and most <= least:
            scope.nodes[count.name] = edited(count, [count.input[0], size.input[0], *count.input[2:]])

    rewrite_each(graph, ["Bincount", "DenseBincount"], fix)


@repairs("Bincount", "DenseBincount")
def dense_counts(site: Site) -> None:
    ids, size, weights = site.inputs
    weighted = _weights(site, weights)
    if site.operator == "Bincount":
        ids = site.op("Reshape", ids, np.array([-1]))
        weighted = weighted and site.op("Reshape", weighted, np.array([-1]))
    known = site.constant(size)
    bins = (
        site.op("Reshape", site.cast(size, np.int64), np.zeros(0, np.int64))
        if known is None
        else np.int64(known.item())
    )
    site.becomes(_counts(site, ids, bins, weighted, site.dtype(weights)))


@repairs("DenseCountSparseOutput")
def sparse_counts(site: Site) -> None:
    op, (ids, weights), size = site.op, site.inputs, site.attribute("maxlength")
    if size < 0:
        raise ValueError("the counts need a `maxlength`")
    bins, dtype = np.int64(size), site.dtype(weights)
    counts = _counts(site, ids, bins, _weights(site, weights), dtype)
    seen = _counts(site, ids, bins, None, dtype) if _weights(site, weights) else counts
    places = op("Transpose", op("NonZero", site.cast(seen, bool)), perm=[1, 0])
    site.becomes(places, op("GatherND", counts, places), op("Shape", counts))


def _weights(site: Site, weights: str) -> str | None:
    """The weights, unless they are the empty tensor that stands for none."""
    return None if site.attribute("binary_output") or 0 in (site.shape(weights) or ()) else weights


def _counts(site: Site, ids: str, size: Operand, weights: str | None, dtype: np.dtype[Any]) -> str:
    """The counts along the last axis. An id beyond the last bin is not counted."""
    op, known, is_binary = site.op, None if isinstance(size, str) else size, site.attribute("binary_output")
    length = (site.shape(ids) or [-1])[-1]
    ids, one, zero = site.cast(ids, np.int64), np.ones((), dtype), np.zeros((), dtype)
    is_small = known is not None and known.item() * (length if length > 0 else _USUAL_LENGTH) <= _MOST_COMPARISONS
    if is_small or (site.opset < SCATTER_SUMS_SINCE and not is_binary):
        bins: Operand = op("Range", np.int64(0), size, np.int64(1)) if known is None else np.arange(known.item())
        hits = op("Equal", site.with_axes("Unsqueeze", ids, [-1]), bins)
        amounts = (
            op("Where", hits, site.with_axes("Unsqueeze", weights, [-1]), zero) if weights else site.cast(hits, dtype)
        )
        # Counted from the end, ONNX Runtime leaves the axis of an empty tensor in place.
        counts = site.with_axes("ReduceSum", amounts, [site.rank(ids) - 1], keepdims=0)
        return site.cast(op("Greater", counts, zero), dtype) if is_binary else counts
    with_a_spare = op("Add", op("Reshape", size, np.array([1])), np.int64(1))
    rows = op("Slice", op("Shape", ids), np.array([0]), np.array([-1]))
    is_outside = op("Or", op("Less", ids, np.int64(0)), op("Not", op("Less", ids, size)))
    counts = op(
        "ScatterElements",
        op("Expand", zero, op("Concat", rows, with_a_spare, axis=0)),
        op("Where", is_outside, size, ids),
        weights or op("Expand", one, op("Shape", ids)),
        axis=-1,
        **({} if is_binary else {"reduction": "add"}),
    )
    return op("Slice", counts, np.array([0]), np.array([-1]), np.array([-1]))
