"""Change a model's opset."""

import onnx
import onnx_ir as ir
from onnx import version_converter

from modelkiln.contract.errors import gist
from modelkiln.conversion.core.errors import ExportError
from modelkiln.conversion.core.onnx_files import INLINE_BYTES
from modelkiln.conversion.core.operators import constant, input_at
from modelkiln.conversion.passes.fixed_inputs import FixInputsPass

_FIRST_RESIZE = 10


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


class ChangeOpsetPass(ir.passes.FunctionalPass):
    """Convert a model to another opset with ONNX's own converter. Raises `ExportError`.

    onnxscript's converter starts at opset 18. Below that it calls this one, and hides a failure and its reason.
    """

    def __init__(self, opset: int) -> None:
        self._opset = opset

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        own, opset = opset_of(model), self._opset
        if own in (0, opset):
            return ir.passes.PassResult(model.clone(), modified=False)
        # The converter copies what it is given, so the weights go round it as inputs.
        skeleton, weights = model.clone(), {}
        for name, value in list(skeleton.graph.initializers.items()):
            if value.const_value is not None and value.const_value.nbytes > INLINE_BYTES:
                weights[name] = value.const_value
                skeleton.graph.initializers.pop(name)
                value.type, value.shape = (
                    ir.TensorType(value.const_value.dtype),
                    ir.Shape(value.const_value.shape.numpy()),
                )
                value.const_value = None
                skeleton.graph.inputs.append(value)
        ir.external_data.load_to_model(skeleton)  # What is left, in the bodies of loops.
        try:
            changed = ir.from_proto(version_converter.convert_version(ir.to_proto(skeleton), opset))
        except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
            message = f"The model has opset {own}, and cannot be changed to {opset}: {gist(error)}"
            raise ExportError("invalid_options", message, f"Ask for opset {own}, or leave `opset` out.") from error
        FixInputsPass(weights)(changed)
        if own == _FIRST_RESIZE < opset:
            _round_up_where_shrinking(changed)
        return ir.passes.PassResult(changed, modified=True)


def _round_up_where_shrinking(model: ir.Model) -> None:
    """The first Resize takes the next pixel when it shrinks, and the converter always has it take the one before."""
    for node in model.graph.all_nodes():
        if node.op_type != "Resize" or node.attributes.get_string("mode", "nearest") != "nearest":
            continue
        scales = constant(input_at(node, 2))
        if scales is not None and scales.min() < 1 and scales.max() <= 1:
            node.attributes.add(ir.AttrString("nearest_mode", "ceil"))
