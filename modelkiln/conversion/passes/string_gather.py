"""Gather strings one by one. Of each row that ONNX Runtime's Gather picks, it copies only the first string."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from modelkiln.conversion.core.graph_editor import GraphEditor, set_inputs
from modelkiln.conversion.passes.node_rewrite import NodeRewritePass


class GatherStringsSinglyPass(NodeRewritePass):
    """Have a Gather pick the strings' positions, and then fetch those from the flattened strings."""

    operators = ("Gather",)
    enters_subgraphs = True

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        given = (*model.graph.inputs, *(value for graph in model.graphs() for value in graph.initializers.values()))
        if not any(value.dtype == ir.DataType.STRING for value in given):
            return ir.passes.PassResult(model, modified=False)
        return super().call(ShapeInferencePass(check_type=False, strict_mode=False)(model).model)

    def rewrite(self, node: ir.Node, editor: GraphEditor) -> bool:
        strings, indices = node.inputs
        if strings is None or indices is None or strings.dtype != ir.DataType.STRING:
            return False
        if strings.shape is not None and len(strings.shape) == 1:
            return False
        count, shape = editor.before(node, "Size", strings), editor.before(node, "Shape", strings)
        numbers = editor.before(node, "Range", np.array(0, np.int64), count, np.array(1, np.int64))
        axis = node.attributes.pop("axis", ir.AttrInt64("axis", 0)).as_int()
        positions = editor.before(node, "Gather", editor.before(node, "Reshape", numbers, shape), indices, axis=axis)
        set_inputs(node, editor.before(node, "Reshape", strings, [-1]), positions)
        return True
