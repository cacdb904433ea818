"""The inputs and outputs of an ONNX model, as the report gives them."""

import onnx_ir as ir

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.report import Dimension, TensorSpec


def input_specs(model: ir.Model) -> list[TensorSpec]:
    return [spec_of(value) for value in model.graph.inputs if not value.is_initializer()]


def output_specs(model: ir.Model) -> list[TensorSpec]:
    return [spec_of(value) for value in model.graph.outputs]


def spec_of(value: ir.Value) -> TensorSpec:
    if not isinstance(value.type, ir.TensorType) or not value.dtype:
        message = f"{value.name} is not a tensor of a stated type, and only tensors can be compared."
        hint = "Export the model with tensor inputs and outputs (for scikit-learn, with zipmap off)."
        raise ModelkilnError("unsupported_op", message, hint)
    return TensorSpec(
        name=str(value.name),
        dtype="string" if value.dtype == ir.DataType.STRING else value.dtype.numpy().name,
        shape=None if value.shape is None else list(map(_dimension, value.shape)),
    )


def _dimension(size: int | ir.SymbolicDim) -> Dimension:
    """One size or symbol, or None. Exporters write a free size as 0, -1 or "?" too."""
    if isinstance(size, int):
        return size if size > 0 else None
    return size.value if size.value not in ("", "?", "-1", "None") else None
