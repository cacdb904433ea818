"""Replace a mean over an image with global pooling."""

import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor, set_inputs
from modelkiln.conversion.core.operators import constant, input_at
from modelkiln.conversion.passes.node_rewrite import NodeRewritePass


class MeanToGlobalPoolPass(NodeRewritePass):
    """Turn a ReduceMean over height and width into GlobalAveragePool, which runtimes do in their own layout."""

    operators = ("ReduceMean",)

    def rewrite(self, node: ir.Node, editor: GraphEditor) -> bool:
        image, given = node.inputs[0], constant(input_at(node, 1))
        axes = node.attributes.get_ints("axes") or ([] if given is None else given.tolist())
        if image is None or image.dtype != ir.DataType.FLOAT or len(image.shape or ()) != 4:
            return False
        if sorted(axis % 4 for axis in axes) != [2, 3]:
            return False
        keeps_axes = node.attributes.get_int("keepdims") != 0
        node.attributes.clear()
        node.op_type = "GlobalAveragePool" if keeps_axes else "Flatten"
        set_inputs(node, image if keeps_axes else editor.before(node, "GlobalAveragePool", image))
        return True
