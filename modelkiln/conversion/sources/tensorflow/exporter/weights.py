"""Keep layers' weights out of the graph that is exported.

TensorFlow's optimiser and tf2onnx copy the graph many times, and neither takes one past 2 GB.
"""

import numpy as np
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
            tensor = _lazy_tensor(node)
            if tensor.nbytes > INLINE_BYTES:
                weights[f"{node.name}:0"] = tensor
                graph.put(make_placeholder(node.name, node.attr["dtype"].type, tensor.shape.numpy()))
    return weights


def _lazy_tensor(constant: Node) -> ir.LazyTensor:
    """A tensor that is read from the node each time that it is needed, so that no copy of it stays in memory."""
    proto = constant.attr["value"].tensor
    dtype = ir.DataType.from_numpy(np.dtype(tf.as_dtype(proto.dtype).as_numpy_dtype))
    shape = ir.Shape([size.size for size in proto.tensor_shape.dim])
    return ir.LazyTensor(lambda: ir.tensor(tf.make_ndarray(proto)), dtype, shape, name=f"{constant.name}:0")
