"""Let a channels-first graph run on a CPU, whose TensorFlow kernels take only channels last."""

import numpy as np
import tensorflow as tf

from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    edited,
    make_constant,
    make_node,
    node_name,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import TRANSPOSED_CONVOLUTIONS

_CHANNELS_LAST = {b"NCHW": (b"NHWC", [0, 2, 3, 1]), b"NCDHW": (b"NDHWC", [0, 2, 3, 4, 1])}
# The position of the image among each operator's inputs, then those of any vectors with an entry for each axis.
_OPERANDS = {
    **dict.fromkeys(("AvgPool", "AvgPool3D", "Conv2D", "Conv3D", "DepthToSpace", "DepthwiseConv2dNative"), (0,)),
    **dict.fromkeys(("MaxPool", "MaxPool3D", "SpaceToDepth"), (0,)),
    **dict.fromkeys(TRANSPOSED_CONVOLUTIONS, (2, 0)),
    "MaxPoolV2": (0, 1, 2),
}


def is_channels_first(node: Node) -> bool:
    return node.op in _OPERANDS and node.attr["data_format"].s in _CHANNELS_LAST


def to_channels_last(graph: Graph) -> None:
    for node in graph:
        if is_channels_first(node):
            _wrap_in_transposes(graph, node)


def _wrap_in_transposes(graph: Graph, node: Node) -> None:
    data_format, order = _CHANNELS_LAST[node.attr["data_format"].s]
    image, *vectors = _OPERANDS[node.op]
    inner = edited(node)
    inner.name = f"{node.name}/channels_last"
    inner.attr["data_format"].s = data_format
    for name, width in (("strides", 1), ("ksize", 1), ("dilations", 1), ("explicit_paddings", 2)):
        if name in inner.attr and (entries := inner.attr[name].list.i):
            entries[:] = np.reshape(list(entries), (-1, width))[order].ravel().tolist()

    def constant(label: str, value: object) -> str:
        # The control dependency puts it in the same branch or loop as the image.
        graph.put(
            make_constant(f"{inner.name}/{label}", np.array(value, np.int32), [f"^{node_name(node.input[image])}"])
        )
        return f"{inner.name}/{label}"

    int32, element = tf.int32.as_datatype_enum, node.attr["T"].type
    forward, back = constant("order", order), constant("order_back", np.argsort(order))
    inner.input[image] = f"{inner.name}/image"
    graph.put(make_node(inner.input[image], "Transpose", [node.input[image], forward], T=element, Tperm=int32))
    for position in vectors:
        inner.input[position] = f"{inner.name}/vector_{position}"
        graph.put(
            make_node(inner.input[position], "Gather", [node.input[position], forward], Tparams=int32, Tindices=int32)
        )
    graph.put(inner)
    graph.put(make_node(node.name, "Transpose", [inner.name, back], T=element, Tperm=int32))
