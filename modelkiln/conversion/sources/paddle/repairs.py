"""Mend the patterns that paddle2onnx writes for operators that it gets wrong on some values."""

from collections.abc import Callable

import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.passes.node_rewrite import NodeRewritePass, sole_producer


class LogSigmoidPass(NodeRewritePass):
    """Compute the logarithm of a sigmoid as a softplus. ONNX Runtime's sigmoid is 0 below about -18."""

    operators = ("Log",)
    enters_subgraphs = True

    def rewrite(self, node: ir.Node, editor: GraphEditor) -> bool:
        sigmoid = node.inputs[0] and node.inputs[0].producer()
        if not sigmoid or sigmoid.op_type != "Sigmoid" or (scores := sigmoid.inputs[0]) is None:
            return False
        node.op_type = "Neg"
        node.replace_input_with(0, editor.before(node, "Softplus", editor.before(node, "Neg", scores)))
        return True


class IntegerFloorDivisionPass(NodeRewritePass):
    """Divide integers as integers, where paddle2onnx goes through float32."""

    operators = ("Cast",)
    enters_subgraphs = True

    def rewrite(self, node: ir.Node, editor: GraphEditor) -> bool:
        floor = sole_producer(node.inputs[0], "Floor")
        division = sole_producer(floor.inputs[0], "Div") if floor else None
        casts = [value.producer() for value in division.inputs if value] if division else []
        operands = [value for cast in casts if cast and cast.op_type == "Cast" and (value := cast.inputs[0])]
        dtype = ir.DataType(node.attributes.get_int("to", 0))
        if len(operands) != 2 or not dtype.is_integer() or any(value.dtype != dtype for value in operands):
            return False
        multiple = editor.before(node, "Sub", operands[0], editor.before(node, "Mod", *operands))
        node.replace_input_with(0, editor.before(node, "Div", multiple, operands[1]))
        return True


# An author may have written the same pattern out and meant it, so each is a step that the check can leave out.
REPAIRS: dict[str, Callable[[], NodeRewritePass]] = {
    "the repair of log-sigmoid": LogSigmoidPass,
    "the repair of integer division": IntegerFloorDivisionPass,
}
