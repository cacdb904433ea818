"""Find the inputs whose values decide a shape. TensorRT wants a range of values for each, not of shapes."""

import math
from collections import defaultdict

import onnx_ir as ir

from modelkiln.conversion.core.operators import input_at

# The positions at which each operator takes sizes.
_SHAPE_OPERANDS = {
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Split", "Tile", "TopK"), (1,)),
    "ConstantOfShape": (0,),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
}
# What TensorRT computes on the host, before the engine runs.
_SHAPE_ARITHMETIC = {
    *("Abs", "Add", "Cast", "Ceil", "Clip", "Concat", "Div", "Floor", "Gather", "Identity", "Max", "Min", "Mod"),
    *("Mul", "Neg", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "Reshape", "Round", "Slice", "Split"),
    *("Squeeze", "Sub", "Unsqueeze", "Where"),
}
_MOST_VALUES = 8


def shape_inputs(model: ir.Model) -> dict[str, set[str]]:
    """The inputs whose values decide a shape, each with the operators that take their sizes from it."""
    users: dict[ir.Value, set[str]] = defaultdict(set)
    for node in reversed(list(model.graph.all_nodes())):
        for position in _SHAPE_OPERANDS.get(node.op_type, ()):
            if (operand := input_at(node, position)) is not None:
                users[operand].add(node.op_type)
        if node.op_type in _SHAPE_ARITHMETIC:
            later = {operator for output in node.outputs for operator in users.get(output, ())}
            for operand in (value for value in node.inputs if value is not None):
                users[operand] |= later
    return {str(value.name): users[value] for value in model.graph.inputs if users[value] and _can_be_a_shape(value)}


def _can_be_a_shape(value: ir.Value) -> bool:
    if value.shape is None or not value.shape.is_static() or value.dtype not in (ir.DataType.INT32, ir.DataType.INT64):
        return False
    return len(value.shape) <= 1 and math.prod(value.shape.numpy()) <= _MOST_VALUES
