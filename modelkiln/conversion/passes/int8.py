"""Quantise a model to int8."""

from collections.abc import Collection, Iterator
from pathlib import Path

import onnx_ir as ir
from onnxruntime import quantization

from modelkiln.contract.errors import ModelkilnError
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.operators import label
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.passes.opset import ChangeOpsetPass, opset_of

_PER_CHANNEL_OPSET = 13
_QUANTISED = ["Conv", "ConvTranspose", "Gemm", "MatMul"]


class _Feeds(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feeds: Iterator[Tensors]) -> None:
        self._feeds = feeds

    def get_next(self) -> Tensors | None:
        return next(self._feeds, None)


def quantisable(model: ir.Model) -> list[ir.Node]:
    """The main graph's float32 convolutions and matrix products."""
    return [node for node in model.graph if node.op_type in _QUANTISED and node.outputs[0].dtype == ir.DataType.FLOAT]


class QuantisePass(ir.passes.FunctionalPass):
    """Add Q/DQ pairs, calibrated on `feeds`, as TensorRT takes them: symmetric, per channel, with float biases.

    The calibration is stored in `ranges`, and taken from there if that file exists. The `spared` layers get no pairs.
    """

    def __init__(self, feeds: Iterator[Tensors], ranges: Path | None = None, spared: Collection[str] = ()) -> None:
        self._feeds, self._ranges, self._spared = feeds, ranges, spared

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        if not quantisable(model) or any(node.op_type == "DequantizeLinear" for node in model.graph):
            message = "The model is quantised already, or has no float32 convolution or matrix product outside loops."
            raise ModelkilnError("invalid_options", message, "Leave `precision` out.")
        path, model = onnx_files.new_path(), model.clone()
        for layer in quantisable(model):  # ONNX Runtime knows the layers to spare only by their names.
            layer.name = label(layer)
        quantization.quantize_static(
            onnx_files.save_draft(ChangeOpsetPass(max(opset_of(model), _PER_CHANNEL_OPSET))(model).model),
            path,
            _Feeds(self._feeds),
            quant_format=quantization.QuantFormat.QDQ,
            op_types_to_quantize=_QUANTISED,
            nodes_to_exclude=list(self._spared),
            calibration_cache_path=self._ranges,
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
