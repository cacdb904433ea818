"""Keep one copy of equal weights."""

import onnx_ir as ir
from onnx_ir.passes.common import DeduplicateInitializersPass

from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.operators import constant, input_at


class SeparateZeroPointsPass(ir.passes.InPlacePass):
    """Give each dequantised weight an int8 zero point of its own.

    With `session.x64quantprecision`, ONNX Runtime cannot load a model in which two weights share one.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        editor, seen, is_modified = GraphEditor(model, "zero_point"), set[ir.Value | None](), False
        for node in (node for node in model.graph.all_nodes() if node.op_type == "DequantizeLinear"):
            zero = input_at(node, 2)
            if zero in seen and (content := constant(zero)) is not None and content.dtype == "int8":
                node.replace_input_with(2, editor.constant(content))
                is_modified = True
            seen.add(zero)
        return ir.passes.PassResult(model, is_modified)


class ShareEqualWeightsPass(ir.passes.Sequential):
    """Share equal weights, but for int8 zero points."""

    def __init__(self) -> None:
        super().__init__(DeduplicateInitializersPass(), SeparateZeroPointsPass())
