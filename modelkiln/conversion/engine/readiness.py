"""Say, without TensorRT, what would stop it from taking a model.

The rules come from onnx-tensorrt's operator table and importers, and from trial builds with TensorRT-RTX.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from modelkiln.contract.report import Obstacle, Readiness
from modelkiln.conversion.core.operators import bodies_of, constant, input_at, is_standard, label, may_be_a_plugin
from modelkiln.conversion.engine.operator_limits import exceeded_limits, reduces
from modelkiln.conversion.passes.single_precision import has_doubles

TENSORRT = "TensorRT 11.4"
RTX = "TensorRT-RTX 1.7"
ONLY_RTX_LACKS = {"DeformConv", "NonMaxSuppression", "NonZero", "RoiAlign"}
_LACKING = {
    *("AffineGrid", "Bernoulli", "BitCast", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"),
    *("CenterCropPad", "Col2Im", "Compress", "ConcatFromSequence", "ConvInteger", "CumProd", "DFT", "Det"),
    *("DynamicQuantizeLinear", "ImageDecoder", "MatMulInteger", "MaxRoiPool", "MaxUnpool", "MelWeightMatrix"),
    *("Multinomial", "NegativeLogLikelihoodLoss", "QLinearConv", "QLinearMatMul", "RegexFullMatch"),
    *("SoftmaxCrossEntropyLoss", "SplitToSequence", "TfIdfVectorizer", "Unique"),
    *("Expm1", "GeGLU", "GroupedMatMul", "Log1p", "LogCumSumExp", "SwiGLU"),
}
_LACKING_FAMILIES = ("Optional", "Sequence", "String")
_LACKING_TYPES = {"STRING", "INT16", "UINT16", "UINT32", "UINT64", "COMPLEX64", "COMPLEX128"}
_MAX_RANK = 8
_DOUBLES = (
    "TensorRT computes float64 as float32, inputs and outputs too. An engine is built from a checked float32 copy."
)


def readiness(model: ir.Model) -> Readiness:
    obstacles = [
        Obstacle(node=str(value.name), operator=None, reason=reason, stops=[TENSORRT, RTX])
        for value in model.graph.inputs
        for reason in _faults_of_a_tensor(value)
    ]
    notes = [_DOUBLES] if has_doubles(model) else []
    for node in model.graph.all_nodes():
        if may_be_a_plugin(node):
            notes.append(f"{node.op_type} at {label(node)} needs a TensorRT plugin of that name.")
        elif reason := next(_faults_of(node), None):
            obstacles.append(Obstacle(node=label(node), operator=node.op_type, reason=reason, stops=[TENSORRT, RTX]))
        elif node.op_type in ONLY_RTX_LACKS or (node.op_type == "ScatterElements" and reduces(node)):
            obstacles.append(
                Obstacle(
                    node=label(node),
                    operator=node.op_type,
                    reason="TensorRT supports this operator, but TensorRT-RTX does not.",
                    stops=[RTX],
                )
            )
    ready = not any(TENSORRT in obstacle.stops for obstacle in obstacles)
    return Readiness(ready=ready, tensorrt_version=TENSORRT.split()[1], obstacles=obstacles, notes=notes)


def _faults_of_a_tensor(value: ir.Value) -> Iterator[str]:
    if value.dtype is not None and value.dtype.name in _LACKING_TYPES:
        yield f"TensorRT has no {value.dtype.name.lower()} tensors."
    if value.shape is not None and len(value.shape) > _MAX_RANK:
        yield f"TensorRT's tensors have at most {_MAX_RANK} dimensions, and this has {len(value.shape)}."


def _faults_of(node: ir.Node) -> Iterator[str]:
    if node.domain or not is_standard(node) or node.op_type in _LACKING or node.op_type.startswith(_LACKING_FAMILIES):
        yield f"TensorRT has no {node.op_type} operator."
    for value in node.outputs:
        yield from _faults_of_a_tensor(value)
    yield from _faults_of_quantisation(node)
    takes_bytes = any(value is not None and value.dtype == ir.DataType.UINT8 for value in node.inputs)
    if takes_bytes and node.op_type not in ("Cast", "Identity", "Shape"):
        yield "TensorRT takes uint8 only as an input or an output, straight before or after a Cast."
    yield from exceeded_limits(node)
    yield from _faults_of_control_flow(node)


def _faults_of_quantisation(node: ir.Node) -> Iterator[str]:
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        zero = constant(input_at(node, 2))
        if zero is not None and (np.any(zero) or zero.dtype in (np.uint8, np.int32)):
            yield "TensorRT takes only symmetric int8 with float biases. Use `precision` on the float model."


def _faults_of_control_flow(node: ir.Node) -> Iterator[str]:
    bodies = bodies_of(node)
    if node.op_type == "If":
        for one, other in zip(*(body.outputs for body in bodies), strict=True):
            if one.shape is not None and other.shape is not None and len(one.shape) != len(other.shape):
                yield "TensorRT needs both branches to give results of the same rank."
    elif node.op_type == "Loop":
        if node.inputs[0] is None and len(node.outputs) > len(node.inputs) - 2:
            yield "TensorRT needs a trip count for a loop whose results are stacked."
        for before, after in zip(bodies[0].inputs[2:], bodies[0].outputs[1:], strict=False):
            step = after.producer()
            if step is not None and step.op_type == "Concat" and before in step.inputs:
                yield "TensorRT needs a loop's state to keep its shape, and this one grows."
