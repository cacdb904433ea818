"""The inputs and outputs of an ONNX model, as the report gives them."""

import onnx

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.report import TensorSpec


def input_specs(model: onnx.ModelProto) -> list[TensorSpec]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return [_spec(value) for value in model.graph.input if value.name not in weights]


def output_specs(model: onnx.ModelProto) -> list[TensorSpec]:
    return [_spec(value) for value in model.graph.output]


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        message = f"{value.name} is not a tensor of a stated type, and only tensors can be compared."
        hint = "Export the model with tensor inputs and outputs (for scikit-learn, with zipmap off)."
        raise ModelkilnError("unsupported_op", message, hint)
    is_text = tensor.elem_type == onnx.TensorProto.STRING
    shape = [size.dim_value if size.dim_value > 0 else size.dim_param or None for size in tensor.shape.dim]
    return TensorSpec(
        name=value.name,
        dtype="string" if is_text else onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name,
        shape=shape if tensor.HasField("shape") else None,
    )
