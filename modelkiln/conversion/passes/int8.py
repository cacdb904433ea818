"""Quantise a model to int8."""

from collections.abc import Iterator

import onnx_ir as ir
from onnxruntime import quantization

from modelkiln.contract.errors import ModelkilnError
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.passes.opset import ChangeOpsetPass, opset_of

_PER_CHANNEL_OPSET = 13
_QUANTISED = ["Conv", "ConvTranspose", "Gemm", "MatMul"]


class _Feeds(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feeds: Iterator[Tensors]) -> None:
        self._feeds = feeds

    def get_next(self) -> Tensors | None:
        return next(self._feeds, None)


class QuantisePass(ir.passes.FunctionalPass):
    """Add Q/DQ pairs, calibrated on `feeds`, as TensorRT takes them: symmetric, per channel, with float biases."""

    def __init__(self, feeds: Iterator[Tensors]) -> None:
        self._feeds = feeds

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        layers = [
            node for node in model.graph if node.op_type in _QUANTISED and node.outputs[0].dtype == ir.DataType.FLOAT
        ]
        if not layers or any(node.op_type == "DequantizeLinear" for node in model.graph):
            message = "The model is quantised already, or has no float32 convolution or matrix product outside loops."
            raise ModelkilnError("invalid_options", message, "Leave `precision` out.")
        path = onnx_files.new_path()
        quantization.quantize_static(
            onnx_files.save_draft(ChangeOpsetPass(max(opset_of(model), _PER_CHANNEL_OPSET))(model).model),
            path,
            _Feeds(self._feeds),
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
        return ir.passes.PassResult(result, modified=True)
