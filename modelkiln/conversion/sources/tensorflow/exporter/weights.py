"""Keep layers' weights out of the graph that is exported.

TensorFlow's optimiser and tf2onnx copy the graph many times, and neither takes one past 2 GB.
"""

import onnx_ir as ir
import tensorflow as tf

from modelkiln.conversion.core.onnx_files import INLINE_BYTES
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, data_inputs, make_placeholder, node_name

# tf2onnx converts each of these without looking at the values of the input at this position.
_WEIGHT_INPUT = {
    **dict.fromkeys(("Conv2D", "Conv3D", "Conv2DBackpropInput", "DepthwiseConv2dNative"), 1),
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2"), 1),
    **dict.fromkeys(("Gather", "GatherV2"), 0),
}
_PLAIN_TYPES = {tf.float16.as_datatype_enum, tf.float32.as_datatype_enum, tf.float64.as_datatype_enum}
_PASSES_ON = {"Identity", "ExpandDims"}


def set_aside(graph: Graph) -> dict[str, ir.TensorProtocol]:
    """Replaces weights with placeholders, and returns them by the placeholders' tensor names."""
    consumers = graph.consumers()

    def only_feeds_layers(name: str) -> bool:
        return bool(consumers[name]) and all(takes_as_weights(user, name) for user in consumers[name])

    def takes_as_weights(user: Node, name: str) -> bool:
        positions = [at for at, tensor in enumerate(data_inputs(user)) if node_name(tensor) == name]
        if user.op in _PASSES_ON:
            return positions == [0] and only_feeds_layers(user.name)
        return positions == [_WEIGHT_INPUT.get(user.op)]

    weights: dict[str, ir.TensorProtocol] = {}
    for node in graph:
        if (
            node.op == "Const"
            and not node.input
            and node.attr["dtype"].type in _PLAIN_TYPES
            and only_feeds_layers(node.name)
        ):
            array = tf.make_ndarray(node.attr["value"].tensor)
            if array.nbytes > INLINE_BYTES:
                weights[f"{node.name}:0"] = ir.tensor(array, name=f"{node.name}:0")
                graph.put(make_placeholder(node.name, node.attr["dtype"].type, array.shape))
    return weights
