"""Keep one copy of equal weights."""

import onnx_ir as ir
from onnx_ir.passes.common import DeduplicateInitializersPass

from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.operators import constant, input_at


class ShareEqualWeightsPass(DeduplicateInitializersPass):
    """Share equal weights, but for int8 zero points.

    With `session.x64quantprecision`, ONNX Runtime cannot load a model in which two weights share one of those.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        result, editor = super().call(model), GraphEditor(model, "zero_point")
        seen: set[ir.Value | None] = set()
        for node in (node for node in model.graph.all_nodes() if node.op_type == "DequantizeLinear"):
            zero = input_at(node, 2)
            if zero in seen and (content := constant(zero)) is not None and content.dtype == "int8":
                node.replace_input_with(2, editor.constant(content))
            seen.add(zero)
        return result
