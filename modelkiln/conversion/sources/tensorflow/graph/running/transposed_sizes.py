"""Make an impossible size for a transposed convolution an error. TensorFlow's oneDNN kernels abort on some."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, Scope
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, edited, make_node, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import TRANSPOSED_CONVOLUTIONS
from modelkiln.conversion.sources.tensorflow.graph.structure.splicing import constant_in, rewrite_each, splice


def guard_sizes(graph: Graph) -> None:
    """Divide each computed size by 1 if a convolution leads from it to the image's size, and otherwise by 0."""
    rewrite_each(graph, TRANSPOSED_CONVOLUTIONS, _guard)


def _guard(scope: Scope, node: Node) -> None:
    is_channels_first = "data_format" in node.attr and node.attr["data_format"].s.startswith(b"NC")
    if constant_in(scope, node.input[0]) is not None or is_channels_first:
        return
    types = [node.attr["Tshape"].type if "Tshape" in node.attr else tf.int32, *[node.attr["T"].type] * 2]
    guard = make_node(f"{node.name}/guarded_sizes", "Identity")
    ties = [] if scope.in_function else [f"^{node_name(node.input[2])}"]
    splice(scope, guard, functools.partial(_checked, node), list(zip(node.input, types, strict=False)), ties)
    scope.nodes[node.name] = edited(node, [guard.name, *node.input[1:]])


def _checked(node: Node, sizes: Any, kernel: Any, image: Any) -> Any:
    def spatial(name: str, default: int, width: int = 1) -> Any:
        entries = node.attr[name].list.i if name in node.attr else ()
        return np.reshape(list(entries), (-1, width))[1:-1].sum(1) if entries else default

    strides, count = spatial("strides", 1), len(node.attr["strides"].list.i) - 2
    window, given = tf.shape(kernel, sizes.dtype), tf.shape(image, sizes.dtype)
    first = (tf.size(sizes) - count) // 2  # The batch and the channels may be left out.
    wanted = sizes[first : first + count]
    reach = 1 if node.attr["padding"].s == b"SAME" else (window[:count] - 1) * spatial("dilations", 1) + 1
    fits = tf.equal((wanted + spatial("explicit_paddings", 0, 2) - reach) // strides + 1, given[1:-1]) & (wanted >= 0)
    ends_fit = tf.equal(sizes[0], given[0]) & (sizes[-1] > 0) & tf.equal(sizes[-1] % window[-2], 0)
    return sizes // tf.cast(tf.reduce_all(fits, 0) & (tf.equal(first, 0) | ends_fit), sizes.dtype)
