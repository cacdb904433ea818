"""Store a quantised model's weights as uint8."""

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.operators import constant, input_at
from modelkiln.conversion.passes.node_rewrite import NodeRewritePass


class UnsignedWeightsPass(NodeRewritePass):
    """Shift int8 weights and their zero points to uint8.

    On x86 processors without VNNI, ONNX Runtime's product of uint8 activations and int8 weights saturates, and the
    results are off by many steps. With both unsigned it is exact.
    """

    operators = ("DequantizeLinear",)
    enters_subgraphs = True

    def rewrite(self, node: ir.Node, editor: GraphEditor) -> bool:
        weights, zero = constant(node.inputs[0]), constant(input_at(node, 2))
        if weights is None or zero is None or weights.dtype != np.int8:
            return False
        for position, signed in ((0, weights), (2, zero)):
            node.replace_input_with(position, editor.constant(np.asarray(signed.astype(np.int16) + 128, np.uint8)))
        return True
