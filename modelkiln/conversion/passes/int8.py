"""int8 as Q/DQ pairs, in the form that TensorRT takes: symmetric, per channel, and with biases left in float."""

from collections.abc import Iterator

import onnx_ir as ir
from onnxruntime import quantization

from modelkiln.contract.errors import ModelkilnError
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.passes import tidy
from modelkiln.conversion.passes.opset import at_opset, opset_of
from modelkiln.conversion.sources.interface import Tensors

_PER_CHANNEL_OPSET = 13
_QUANTISED = ["Conv", "ConvTranspose", "Gemm", "MatMul"]


class _Feeds(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feeds: Iterator[Tensors]) -> None:
        self._feeds = feeds

    def get_next(self) -> Tensors | None:
        return next(self._feeds, None)


def quantised(model: ir.Model, feeds: Iterator[Tensors]) -> ir.Model:
    layers = [node for node in model.graph if node.op_type in _QUANTISED and node.outputs[0].dtype == ir.DataType.FLOAT]
    if not layers or any(node.op_type == "DequantizeLinear" for node in model.graph):
        message = "The model is quantised already, or has no float32 convolution or matrix product outside loops."
        raise ModelkilnError("invalid_options", message, "Leave `precision` out.")
    path = onnx_files.new_path()
    quantization.quantize_static(
        onnx_files.save_draft(at_opset(model, max(opset_of(model), _PER_CHANNEL_OPSET))),
        path,
        _Feeds(feeds),
        quant_format=quantization.QuantFormat.QDQ,
        op_types_to_quantize=_QUANTISED,
        per_channel=True,
        activation_type=quantization.QuantType.QInt8,
        weight_type=quantization.QuantType.QInt8,
        use_external_data_format=True,
        extra_options={
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "QuantizeBias": False,
            # A layer's result stays in float until the next layer. So an output keeps its small values.
            "OpTypesToExcludeOutputQuantization": _QUANTISED,
        },
    )
    result = onnx_files.load(path)
    result.metadata_props.pop("onnx.infer", None)
    tidy.lower_ir_version(result)
    return result
