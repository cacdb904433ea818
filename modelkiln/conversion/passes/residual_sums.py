"""Keep ONNX Runtime from fusing a residual connection into the layer normalisation behind it."""

import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.passes.node_rewrite import NodeRewritePass


class ResidualsAsSumsPass(NodeRewritePass):
    """Write such an Add as a Sum. On a CPU, SkipLayerNormalization takes twice as long as the two nodes apart."""

    operators = ("Add",)

    def rewrite(self, node: ir.Node, editor: GraphEditor) -> bool:
        is_normalised = any(user.op_type == "LayerNormalization" for user in node.successors())
        if not is_normalised or any(value is None or value.is_initializer() for value in node.inputs):
            return False
        node.op_type = "Sum"
        return True
