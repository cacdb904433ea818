"""Store an export's eight-bit tensors in the types in which ONNX Runtime computes with them exactly."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass

from modelkiln.contract.edits import Edit
from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.operators import constant
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.passes import DequantiseByCastPass, UnsignedWeightsPass
from modelkiln.conversion.sources.interface import Context

_QUANTISE, _DEQUANTISE = "QuantizeLinear", "DequantizeLinear"


def choose_storage(model: ir.Model, context: Context) -> None:
    """Turn int8 into uint8, whose products do not saturate on x86 processors without VNNI.

    A model that is symmetric int8 throughout stays so if an engine is asked for, since TensorRT takes only that.
    """
    nodes = [node for node in model.graph.all_nodes() if node.op_type in (_QUANTISE, _DEQUANTISE)]
    if not nodes:
        return
    IdentityEliminationPass()(model)
    editor = GraphEditor(model, "quantisation")
    for node in nodes:
        for position in (1, 2):
            if (content := _content(node.inputs[position])) is not None:
                node.replace_input_with(position, editor.constant(content))
    _FloatLayersPass()(model)
    zeros = {node: constant(node.inputs[2]) for node in nodes if node.graph is not None}
    if zeros and all(zero is not None and zero.dtype == np.int8 and not zero.any() for zero in zeros.values()):
        context.findings.record(_about_symmetric(is_kept=bool(context.options.engine)))
        if context.options.engine:
            return
    UnsignedWeightsPass()(model)
    for node, zero in zeros.items():
        users, is_signed = node.outputs[0].consumers(), zero is not None and zero.dtype == np.int8
        is_inner = not node.outputs[0].is_graph_output() and all(zeros.get(user) is not None for user in users)
        if node.op_type == _QUANTISE and is_signed and is_inner:
            for each in (node, *users):
                each.replace_input_with(2, editor.constant((np.asarray(zeros[each], np.int16) + 128).astype(np.uint8)))
            node.outputs[0].dtype = ir.DataType.UINT8


def _about_symmetric(*, is_kept: bool) -> Edit:
    evidence = "ONNX Runtime's int8 kernels saturate on x86 processors without VNNI, and TensorRT has no uint8 ones."
    if is_kept:
        summary = (
            "Kept the model's symmetric int8, for TensorRT. In ONNX Runtime on an x86 processor without VNNI, it is "
            "right only with the session setting `session.x64quantprecision`."
        )
    else:
        summary = "Stored the model's symmetric int8 as uint8. For TensorRT, set `tensorrt`, which keeps it as int8."
    return Edit.checked("quantisation", summary, evidence)


class _FloatLayersPass(DequantiseByCastPass):
    """Expand the weights of only those layers whose activations are not quantised."""

    def rewrite(self, node: ir.Node, editor: GraphEditor) -> bool:
        return not _meets_quantised_activations(node.outputs[0]) and super().rewrite(node, editor)


def _meets_quantised_activations(weights: ir.Value) -> bool:
    return any(
        _meets_quantised_activations(user.outputs[0])
        if user.op_type == "Transpose"
        else position > 0 and _is_dequantised(user.inputs[0])
        for user, position in weights.uses()
    )


def _is_dequantised(value: ir.Value | None) -> bool:
    node = value.producer() if value is not None else None
    if node is not None and node.op_type in ("Flatten", "Reshape", "Transpose"):
        return _is_dequantised(node.inputs[0])
    return node is not None and node.op_type == _DEQUANTISE


def _content(value: ir.Value | None) -> Array | None:
    """A constant, seen through the casts and reshapes that a translation puts after it."""
    node = value.producer() if value is not None else None
    if node is None or node.op_type not in ("Cast", "Reshape"):
        return constant(value)
    content = _content(node.inputs[0])
    if content is None:
        return None
    if node.op_type == "Cast":
        return content.astype(ir.DataType(node.attributes.get_int("to", 0)).numpy())
    return None if (shape := constant(node.inputs[1])) is None else content.reshape(shape)
