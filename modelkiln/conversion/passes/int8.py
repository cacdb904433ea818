"""Quantise a model to int8 with ONNX Runtime's quantisers: for TensorRT, or for a CPU."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxruntime import quantization

from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.operators import constant, label
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.passes.balanced_rounding import BalanceRoundingPass
from modelkiln.conversion.passes.opset import ChangeOpsetPass, opset_of

Calibration = Literal["min_max", "moving_average", "percentile"]
PRODUCTS = ("Gemm", "MatMul")

_PER_CHANNEL_OPSET = 13
_SEVEN_BIT_STEPS = 64  # On either side of zero, with ONNX Runtime's `reduce_range`.
_LAYERS = ("Conv", "ConvTranspose", *PRODUCTS)
# Between two convolutions, ONNX Runtime keeps these in eight bits too.
_BETWEEN_CONVOLUTIONS = ("Add", "AveragePool", "Clip", "Concat", "GlobalAveragePool", "MaxPool", "Relu")
_CALIBRATIONS: dict[Calibration, dict[str, Any]] = {
    "min_max": {},
    "moving_average": {"CalibMovingAverage": True},  # The mean of each call's extremes.
    "percentile": {"CalibPercentile": 99.999},
}


class _Feeds(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feeds: Iterator[Tensors]) -> None:
        self._feeds = feeds

    def get_next(self) -> Tensors | None:
        return next(self._feeds, None)


def quantisable(model: ir.Model, *, for_a_cpu: bool = False) -> list[ir.Node]:
    """The main graph's float32 convolutions and matrix products. On a CPU, only those with weights are worth it."""
    layers = [node for node in model.graph if node.op_type in _LAYERS and node.outputs[0].dtype == ir.DataType.FLOAT]
    return [
        node
        for node in layers
        if not for_a_cpu or (node.op_type != "ConvTranspose" and node.inputs[1] and node.inputs[1].is_initializer())
    ]


def _prepared(model: ir.Model) -> ir.Model:
    model = model.clone()
    for node in model.graph:  # ONNX Runtime knows nodes only by their names.
        node.name = label(node)
    return ChangeOpsetPass(max(opset_of(model), _PER_CHANNEL_OPSET))(model).model


def _result(path: Path) -> ir.passes.PassResult:
    result = onnx_files.load(path)
    result.metadata_props.pop("onnx.infer", None)
    return ir.passes.PassResult(result, modified=True)


class QuantisePass(ir.passes.FunctionalPass):
    """Add Q/DQ pairs, calibrated on `feeds`, with a scale for each channel of the weights.

    The calibration is stored in `ranges`, and taken from there if that file exists. The `spared` layers get no pairs.
    """

    def __init__(
        self,
        feeds: Iterator[Tensors],
        ranges: Path | None = None,
        spared: Collection[str] = (),
        calibration: Calibration = "min_max",
        *,
        for_a_cpu: bool = False,
    ) -> None:
        self._feeds, self._ranges, self._spared = feeds, ranges, spared
        self._calibration, self._for_a_cpu = calibration, for_a_cpu

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        path, model, methods = onnx_files.new_path(), _prepared(model), quantization.CalibrationMethod
        form = self._cpu_form(model) if self._for_a_cpu else self._tensorrt_form()
        form["extra_options"] |= _CALIBRATIONS[self._calibration]
        draft = onnx_files.save_draft(model)
        quantization.quantize_static(
            draft,
            path,
            _Feeds(self._feeds),
            quant_format=quantization.QuantFormat.QDQ,
            calibrate_method=methods.Percentile if self._calibration == "percentile" else methods.MinMax,
            calibration_cache_path=self._ranges,
            per_channel=True,
            weight_type=quantization.QuantType.QInt8,
            use_external_data_format=True,
            **form,
        )
        return _result(path)

    def _tensorrt_form(self) -> dict[str, Any]:
        """Symmetric, with float biases. A layer's result stays in float, so an output keeps its small values."""
        settings = {"ActivationSymmetric": True, "WeightSymmetric": True, "QuantizeBias": False}
        return {
            "op_types_to_quantize": list(_LAYERS),
            "nodes_to_exclude": list(self._spared),
            "activation_type": quantization.QuantType.QInt8,
            "extra_options": settings | {"OpTypesToExcludeOutputQuantization": list(_LAYERS)},
        }

    def _cpu_form(self, model: ir.Model) -> dict[str, Any]:
        """Unsigned activations, which stay in eight bits from one convolution to the next.

        The weights have seven bits. With eight, products saturate on x86 processors that lack VNNI.
        """
        chosen = {node for node in quantisable(model, for_a_cpu=True) if node.name not in self._spared}
        BalanceRoundingPass(chosen, _SEVEN_BIT_STEPS)(model)
        RemoveUnusedNodesPass()(model)
        in_eight_bits: set[ir.Node | None] = {node for node in chosen if node.op_type == "Conv"}
        for node in (node for node in model.graph if node.op_type in _BETWEEN_CONVOLUTIONS):
            operands = node.inputs[:1] if node.op_type == "Clip" else node.inputs
            if all(value is not None and value.producer() in in_eight_bits for value in operands):
                in_eight_bits.add(node)
        return {
            "op_types_to_quantize": ["Conv", *PRODUCTS, *_BETWEEN_CONVOLUTIONS],
            "nodes_to_exclude": [node.name for node in model.graph if node not in chosen and node not in in_eight_bits],
            "activation_type": quantization.QuantType.QUInt8,
            "reduce_range": True,
            "extra_options": {"OpTypesToExcludeOutputQuantization": list(PRODUCTS)},
        }


class QuantiseDynamicallyPass(ir.passes.FunctionalPass):
    """Quantise the weights of matrix products, to seven bits as above. Their inputs' ranges are found at each call."""

    def __init__(self, spared: Collection[str] = ()) -> None:
        self._spared = spared

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        path, model = onnx_files.new_path(), _prepared(model)
        editor = GraphEditor(model, "untied")
        # The quantiser makes each Gemm a MatMul of another name, and transposes its weights for all of their users.
        for node in (node for node in model.graph if node.op_type == "Gemm"):
            if (weights := node.inputs[1]) and len(weights.uses()) > 1 and (content := constant(weights)) is not None:
                node.replace_input_with(1, editor.constant(content))
        draft = onnx_files.save_draft(model)
        quantization.quantize_dynamic(
            draft,
            path,
            op_types_to_quantize=["MatMul"],
            nodes_to_exclude=[f"{name}{end}" for name in self._spared for end in ("", "_MatMul")],
            per_channel=True,
            reduce_range=True,
            use_external_data_format=True,
        )
        return _result(path)
