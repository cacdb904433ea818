"""Expand eight-bit weights with plain arithmetic, for layers that compute in float."""

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.operators import constant, input_at
from modelkiln.conversion.passes.node_rewrite import NodeRewritePass


class DequantiseByCastPass(NodeRewritePass):
    """Replace the DequantizeLinear of eight-bit weights with Cast, Sub and Mul. They are still stored in eight bits.

    ONNX Runtime would fuse it with a MatMul into a kernel that rounds the activations to eight bits, in its own way.
    They become unsigned, since TensorRT allows an int8 constant only before DequantizeLinear.
    """

    operators = ("DequantizeLinear",)
    enters_subgraphs = True

    def rewrite(self, node: ir.Node, editor: GraphEditor) -> bool:
        weights, scale, zero = (constant(input_at(node, at)) for at in range(3))
        if weights is None or scale is None or zero is None or weights.dtype.itemsize > 1:
            return False
        shape = np.ones(weights.ndim, int)
        if scale.size > 1:
            shape[node.attributes.get_int("axis", 1)] = -1
        lowest = np.float32(np.iinfo(weights.dtype).min)
        unsigned = editor.before(node, "Cast", (weights - lowest).astype(np.uint8), to=ir.DataType.FLOAT)
        steps = editor.before(node, "Sub", unsigned, (zero - lowest).reshape(shape))
        editor.hand_over(node.outputs[0], editor.before(node, "Mul", steps, scale.reshape(shape)))
        assert node.graph is not None
        node.graph.remove(node, safe=True)
        return True
