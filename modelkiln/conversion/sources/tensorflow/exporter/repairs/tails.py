"""Sigmoids and error functions whose small values matter.

ONNX Runtime's Sigmoid is right only to about 1e-7, and is 0 below about -18. That is harmless until a logarithm, a
root or a division magnifies it, so only there is the sigmoid written out. The same goes for erfc as 1 - erf.
"""

import math
from typing import Any

import numpy as np

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Operand, Site, repairs

_MAGNIFIES = {"Inv", "Log", "Reciprocal", "Rsqrt", "Sqrt", "TFL_L2_NORMALIZATION"}
_DIVISIONS = {"Div", "DivNoNan", "RealDiv"}
# A tiny operand can make their result tiny.
_KEEPS_SMALL = {
    *("Cast", "Concat", "ConcatV2", "DepthToSpace", "ExpandDims", "Flatten", "GatherNd", "GatherV2", "Identity"),
    *("MirrorPad", "Pack", "Pad", "PadV2", "Reshape", "ReverseV2", "Select", "SelectV2", "Slice", "Split", "SplitV"),
    *("Squeeze", "StopGradient", "StridedSlice", "Tile", "TopKV2", "Transpose", "Unpack", "TFL_CONCATENATION"),
    *("Abs", "Add", "AddN", "AddV2", "ClipByValue", "Maximum", "Minimum", "Mul", "Neg", "Pow", "Square", *_DIVISIONS),
    *("AvgPool", "Cumprod", "Cumsum", "Max", "MaxPool", "Mean", "Min", "Prod", "Sum"),
    *("ResizeBilinear", "ResizeNearestNeighbor", "TFL_RESIZE_NEAREST_NEIGHBOR", "TFL_RELU_0_TO_1"),
}


@repairs("Sigmoid")
def sigmoid(site: Site) -> None:
    if _is_magnified(site):
        site.becomes(_without_denormals(site, _written_out(site)))
    else:
        site.as_stock()


@repairs("TFL_LOGISTIC")
def sigmoid_in_tflite(site: Site) -> None:
    if _is_magnified(site):
        site.becomes(_written_out(site))
    else:
        site.as_operator("Sigmoid", site.inputs).as_stock()


def _written_out(site: Site) -> str:
    """Add a sigmoid whose exponential cannot overflow."""
    op, (x,), one = site.op, site.inputs, site.number(1)
    small = op("Exp", op("Neg", op("Abs", x)))
    return op("Div", op("Where", op("Less", x, site.number(0)), small, one), op("Add", small, one))


@repairs("Erfc")
def erfc(site: Site) -> None:
    """Convert Erfc, which ONNX lacks. Every exact GELU has one."""
    op, (x,), one = site.op, site.inputs, site.number(1)
    plain = op("Sub", one, op("Erf", x))
    if not _is_magnified(site):
        site.becomes(plain)
        return
    t = op("Reciprocal", op("Max", x, one))
    highest, *rest = _erfc_tail_polynomial()
    polynomial: Operand = site.number(highest)
    for coefficient in rest:
        polynomial = op("Add", op("Mul", polynomial, t), site.number(coefficient))
    tail = op("Mul", op("Mul", polynomial, t), op("Exp", op("Neg", op("Mul", x, x))))
    site.becomes(op("Where", op("Greater", x, one), _without_denormals(site, tail), plain))


def _without_denormals(site: Site, values: str) -> str:
    """TensorFlow flushes them to zero, and a logarithm tells the two apart."""
    computed_in = np.promote_types(site.dtype(site.inputs[0]), np.float32)
    smallest = site.number(float(np.finfo(computed_in).tiny))
    return site.op("Where", site.op("Less", values, smallest), site.number(0), values)


def _erfc_tail_polynomial() -> Array:
    """The coefficients of x * exp(x²) * erfc(x) in powers of 1 / x, the highest first. It is smooth for x above 1."""
    points = 1 / np.linspace(0.04, 1, 200)
    return np.polyfit(1 / points, [x * math.exp(x * x) * math.erfc(x) for x in points], 9)


def _is_magnified(site: Site) -> bool:
    pending, seen = list(site.node.output), set()
    while pending:
        tensor = pending.pop()
        for user in site.graph.find_output_consumers(tensor):
            if _magnifies(site, user, tensor):
                return True
            # Runtimes have fast kernels for swish and GELU.
            is_gate = user.type == "Mul" and _is_gate(site, user, tensor)
            is_complement = user.type == "Sub" and site.constant(user.input[0]) is not None
            if (user.type in _KEEPS_SMALL or is_complement) and not is_gate and user.name not in seen:
                seen.add(user.name)
                pending += user.output
    return False


def _is_gate(site: Site, product: Any, tensor: str) -> bool:
    """Whether the function's value multiplies its own argument, which in a GELU is scaled first."""
    others = {source for name in product.input if name != tensor for source in _unscaled(site, name)}
    return not others.isdisjoint(_unscaled(site, site.inputs[0]))


def _unscaled(site: Site, tensor: str) -> list[str]:
    """The tensor, and those of which it is a constant multiple."""
    node = site.producer(tensor)
    if node is None or node.type not in ("Identity", "Mul", "Neg", *_DIVISIONS):
        return [tensor]
    variables = [name for name in node.input if site.constant(name) is None]
    is_multiple = len(variables) == 1 and (node.type not in _DIVISIONS or variables[0] == node.input[0])
    return [tensor, *(_unscaled(site, variables[0]) if is_multiple else ())]


def _magnifies(site: Site, user: Any, tensor: str) -> bool:
    if user.type == "Pow" and user.input[0] == tensor:
        exponent = site.constant(user.input[1])
        return exponent is None or bool((exponent < 1).any())
    return user.type in _MAGNIFIES or (user.type in (*_DIVISIONS, "Xlogy") and user.input[1] == tensor)
