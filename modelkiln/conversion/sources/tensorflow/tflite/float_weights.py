"""Expand eight-bit weights with plain arithmetic, for layers that compute in float."""

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.operators import constant, input_at
from modelkiln.conversion.passes.node_rewrite import NodeRewritePass


class DequantiseByCastPass(NodeRewritePass):
    """Replace the DequantizeLinear of eight-bit weights with a Cast and a Mul. They are still stored in eight bits.

    ONNX Runtime would fuse it with a MatMul into a kernel that rounds the activations to eight bits, in its own way.
    """

    operators = ("DequantizeLinear",)
    enters_subgraphs = True

    def rewrite(self, node: ir.Node, editor: GraphEditor) -> bool:
        stored, (weights, scale, zero) = node.inputs[0], (constant(input_at(node, at)) for at in range(3))
        if stored is None or weights is None or scale is None or zero is None or weights.dtype.itemsize > 1:
            return False
        shape = np.ones(weights.ndim, int)
        if scale.size > 1:
            shape[node.attributes.get_int("axis", 1)] = -1
        steps = editor.before(node, "Cast", stored, to=ir.DataType.FLOAT)
        if zero.any():
            steps = editor.before(node, "Sub", steps, zero.astype(np.float32).reshape(shape))
        editor.hand_over(node.outputs[0], editor.before(node, "Mul", steps, scale.reshape(shape)))
        assert node.graph is not None
        node.graph.remove(node, safe=True)
        return True
