"""Make nodes compute in a narrower type, and make a twin that rounds as they would."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.operators import is_standard
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.passes.opset import opset_of

FLOAT = ir.DataType.FLOAT
BFLOAT16_OPSET = 22  # The first with Conv in bfloat16.
_NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def narrow_inputs(node: ir.Node, model: ir.Model, dtype: ir.DataType) -> list[int]:
    """The positions of the inputs that decide the type of its float32 results, if they may have `dtype`."""
    if not is_standard(node) or any(value.dtype is None for value in node.outputs if value.name):
        return []
    schema = onnx.defs.get_schema(node.op_type, model.opset_imports[node.domain], node.domain)

    def formal(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], at: int) -> onnx.defs.OpSchema.FormalParameter:
        return parameters[min(at, len(parameters) - 1)]

    kinds = {formal(schema.outputs, at).type_str for at, value in enumerate(node.outputs) if value.dtype == FLOAT}
    if node.op_type == "BatchNormalization":  # TensorRT wants one type for all of a node's inputs.
        kinds = {parameter.type_str for parameter in schema.inputs}
    positions = [at for at, value in enumerate(node.inputs) if value and formal(schema.inputs, at).type_str in kinds]
    allowed = all(f"tensor({dtype.name.lower()})" in formal(schema.inputs, at).types for at in positions)
    is_decided = kinds <= {formal(schema.inputs, at).type_str for at in positions}
    return positions if allowed and is_decided else []


class NarrowPrecisionPass(ir.passes.FunctionalPass):
    """Make the nodes with these `results` compute in `dtype`. The model's inputs and outputs keep their types."""

    def __init__(self, dtype: ir.DataType, results: Collection[str]) -> None:
        self._dtype, self._results = dtype, results

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        model, dtype = model.clone(), self._dtype
        editor, narrow = GraphEditor(model, dtype.name.lower()), dict[ir.Value, ir.Value]()
        for node in [node for node in model.graph if node.outputs[0].name in self._results]:
            for position in narrow_inputs(node, model, dtype):
                value = node.inputs[position]
                assert value is not None
                if value not in narrow and value.const_value is not None:
                    narrow[value] = editor.constant(_rounded(value.const_value, dtype))
                elif value not in narrow:
                    narrow[value] = _typed(editor.before(node, "Cast", value, to=dtype), dtype, value)
                node.replace_input_with(position, narrow[value])
            for value in [value for value in node.outputs if value.dtype == FLOAT and value.name]:
                narrow[_cast_after(editor, value, FLOAT)] = _typed(value, dtype, value)
        RemoveUnusedNodesPass()(model)
        return ir.passes.PassResult(model, modified=True)


class RoundingTwinPass(ir.passes.FunctionalPass):
    """Make a narrowed model's twin: a float32 copy that rounds each narrow tensor.

    ONNX Runtime cannot run bfloat16 on a CPU, and runs float16 in float32, which hides overflow.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        model = model.clone()
        # This opset adds only bfloat16 to its operators, and ONNX Runtime lacks some of them in it, such as RoiAlign.
        if opset_of(model) == BFLOAT16_OPSET:
            model.opset_imports[""] -= 1
        editor, graph = GraphEditor(model, "twin"), model.graph
        narrow_outputs = {str(value.name): value.dtype for value in graph.outputs if value.dtype in _NARROW}
        for value in graph.initializers.values():
            if value.const_value is not None and value.const_value.dtype in _NARROW:
                value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32), name=value.name)
                value.type = ir.TensorType(FLOAT)
        nodes = list(graph)
        for value in [value for value in graph.inputs if value.dtype in _NARROW]:
            users, wide = value.uses(), editor.before(nodes[0], "Cast", value, to=FLOAT)
            for user, position in users:
                user.replace_input_with(position, wide)
        for node in nodes:
            for value in [value for value in node.outputs if value.dtype in _NARROW]:
                dtype = value.dtype or FLOAT
                rounded = _cast_after(editor, value, dtype)
                if node.op_type not in ("Cast", "ConstantOfShape", "DequantizeLinear"):
                    value.type = ir.TensorType(FLOAT)
                _cast_after(editor, rounded, FLOAT)
        for value in list(graph.outputs):
            if back := narrow_outputs.get(str(value.name)):
                editor.cast_output(value, back)
        return ir.passes.PassResult(model, modified=True)


def _rounded(tensor: ir.TensorProtocol, dtype: ir.DataType) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(tensor.numpy()).astype(dtype.numpy())


def _typed(value: ir.Value, dtype: ir.DataType, like: ir.Value) -> ir.Value:
    value.type, value.shape = ir.TensorType(dtype), like.shape
    return value


def _cast_after(editor: GraphEditor, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Add a Cast after `value`, whose result takes over its name and its users."""
    producer, cast = value.producer(), editor.node("Cast", value, to=dtype)
    assert producer is not None
    producer.append(cast)
    editor.hand_over(value, cast.outputs[0])
    cast.replace_input_with(0, value)
    return _typed(cast.outputs[0], dtype, value)
