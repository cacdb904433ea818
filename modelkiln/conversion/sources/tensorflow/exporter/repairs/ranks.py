"""Ranks, and orders of axes, that are known only at run time. tf2onnx needs both to be constant."""

import numpy as np
import tensorflow as tf

from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, Scope
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node
from modelkiln.conversion.sources.tensorflow.graph.structure.splicing import (
    range_end,
    rewrite_each,
    source_of,
    splice,
)

_FLAT = np.array([-1])


@repairs("Rank")
def rank(site: Site) -> None:
    site.becomes(site.cast(_length(site, site.op("Shape", site.inputs[0])), np.int32))


@repairs("Transpose")
def transpose(site: Site) -> None:
    """Convert a transpose. With a computed order, each element is gathered from the place that is worked out for it."""
    op, (values, order) = site.op, site.inputs
    if site.constant(order) is not None:
        site.as_stock()
        return
    order, shape, flat = site.cast(order, np.int64), op("Shape", values), op("Reshape", values, _FLAT)
    wanted = op("Gather", shape, order)
    steps = op("Mul", coordinates(site, numbered(site, flat), wanted), op("Gather", _strides(site, shape), order))
    site.becomes(site.reshaped(op("Gather", flat, site.with_axes("ReduceSum", steps, [1], keepdims=0)), wanted))


@repairs("ListDiff")
def difference(site: Site) -> None:
    """Convert the difference of two lists, with which `tensordot` finds the axes that it keeps."""
    op, (values, others) = site.op, site.inputs
    matches = site.cast(op("Equal", site.with_axes("Unsqueeze", values, [1]), others), np.int32)
    is_kept = op("Equal", site.with_axes("ReduceSum", matches, [1], keepdims=0), np.int32(0))
    kept = op("Reshape", op("NonZero", is_kept), _FLAT)
    site.becomes(op("Gather", values, kept), site.cast(kept, site.dtype(site.node.output[1])))


def numbered(site: Site, vector: str) -> str:
    """The numbers from 0 to the length of a vector."""
    return site.op("Range", np.int64(0), _length(site, vector), np.int64(1))


def _length(site: Site, vector: str) -> str:
    """A vector's length. Of a constant shape, ONNX Runtime infers a wrong Size."""
    return site.op("Gather", site.op("Shape", vector), np.int64(0))


def flat_positions(site: Site, places: str, shape: str) -> str:
    """The position in a flattened tensor of each row of coordinates."""
    return site.with_axes("ReduceSum", site.op("Mul", places, _strides(site, shape)), [1], keepdims=0)


def coordinates(site: Site, positions: str, shape: str) -> str:
    """A row of coordinates for each position in a flattened tensor."""
    # Where a size is 0 there are no positions, but ONNX Runtime refuses the divisor all the same.
    shape = site.op("Where", site.op("Equal", shape, np.int64(0)), np.int64(1), shape)
    steps = site.op("Div", site.with_axes("Unsqueeze", positions, [1]), _strides(site, shape))
    return site.op("Mod", steps, shape)


def _strides(site: Site, shape: str) -> str:
    axes = numbered(site, shape)
    is_later = site.op("Less", site.with_axes("Unsqueeze", axes, [1]), axes)
    return site.with_axes("ReduceProd", site.op("Where", is_later, shape, np.int64(1)), [1], keepdims=0)


def flatten_whole_reductions(graph: Graph) -> None:
    """Have each reduction over all axes of a tensor of unknown rank take it flattened, and so along one known axis."""

    def flatten(scope: Scope, node: Node) -> None:
        end = range_end(scope, node.input[1])
        count = source_of(scope, end) if end else None
        if count is None or count.op != "Rank" or count.input[0] != node.input[0]:
            return

        def reduce(values: tf.Tensor) -> None:
            result = getattr(tf.raw_ops, node.op)(input=tf.reshape(values, [-1]), axis=0)
            if node.attr["keep_dims"].b:
                tf.reshape(result, tf.ones_like(tf.shape(values)))

        splice(scope, node, reduce, [(node.input[0], node.attr["T"].type if "T" in node.attr else tf.bool)])

    rewrite_each(graph, ["All", "Any", "EuclideanNorm", "Max", "Mean", "Min", "Prod", "Sum"], flatten)
