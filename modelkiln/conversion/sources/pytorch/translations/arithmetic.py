"""Elementwise functions and reductions that the exporters get wrong at zeros, in the tails or for some types."""

import functools
import math
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.translations.builder import Builder, Tensor, translates

_SATURATED_SOFTPLUS = 15  # From here on, softplus is its input to within float32's rounding.
_HALF_WORD = 2**31
_WORD_BITS = 64


@translates("signbit")
def signbit(op: Builder, x: Tensor) -> Tensor:
    """Only its reciprocal tells -0 from 0."""
    x = op.real(x)
    return (x < 0) | (op("Reciprocal", x) < 0)


@translates("copysign")
def copysign(op: Builder, one: Any, other: Any) -> Tensor:
    x, sign = op.promoted(one, other, to_real=True)
    return abs(x) * op("Where", signbit(op, sign), op.constant(-1, x.dtype), 1)


@translates("atan2", "arctan2")
def atan2(op: Builder, y: Any, x: Any) -> Tensor:
    """The exporters divide 0 by 0, and take the negative x axis for -π."""
    y, x = op.promoted(y, x, to_real=True)
    ratio = op("Where", abs(y).equals(abs(x)), (abs(y) > 0).to(y.dtype), abs(y) / abs(x))
    angle = op("Atan", ratio.to(torch.float32)).to(x.dtype)  # ONNX Runtime has it for no wider type.
    return copysign(op, op("Where", signbit(op, x), -angle + math.pi, angle), y)


@translates("log1p")
def log1p(op: Builder, x: Tensor) -> Tensor:
    """log(1 + x), corrected by how much of a small x the sum has kept."""
    x = op.real(x)
    total = x + 1
    logarithm = op("Log", total)
    return op("Where", total.equals(1), x, op("Where", x > 1, logarithm, logarithm * (x / (total - 1))))


@translates("expm1")
def expm1(op: Builder, x: Tensor) -> Tensor:
    x = op.real(x)
    return op("Tanh", x * 0.5) * (op("Exp", x) + 1)


@translates("log_sigmoid")
def log_sigmoid(op: Builder, x: Tensor) -> Tensor:
    """The exporters take the logarithm of a sigmoid, which ONNX Runtime rounds to 0 below -18."""
    return op("Min", x, 0) - _softplus(op, -abs(x))


def _softplus(op: Builder, x: Tensor) -> Tensor:
    return log1p(op, op("Exp", x)) if x.dtype == torch.float64 else op("Softplus", x)


@translates("log")
def log(op: Builder, x: Any) -> Any:
    """Before a logarithm, a sigmoid is computed as PyTorch does, and not approximated."""
    scores = op.operand_of(x, "Sigmoid") if isinstance(x, Tensor) else None
    return -op("Log", op("Exp", -scores) + 1) if scores else op("Log", op.real(x))


@translates("softplus", only_torchscript=True)
def softplus(op: Builder, x: Tensor, beta: Any, threshold: Any) -> Any:
    if isinstance(threshold, Tensor) or threshold >= _SATURATED_SOFTPLUS:
        return op.stock()
    return op("Where", x * beta > threshold, x, _softplus(op, x * beta) / beta)


@translates("binary_cross_entropy_with_logits", only_torchscript=True)
def logit_loss(op: Builder, x: Tensor, target: Tensor, weight: Any, positive_weight: Any, reduction: int) -> Tensor:
    gain = (op.typed(positive_weight, x.dtype) - 1) * target + 1 if positive_weight is not None else 1
    loss = ((-target + 1) * x - log_sigmoid(op, x) * gain) * (1 if weight is None else weight)
    return op(("ReduceMean", "ReduceSum")[reduction - 1], loss, keepdims=0) if reduction else loss


@translates("logaddexp")
def logaddexp(op: Builder, one: Any, other: Any) -> Tensor:
    """The exporter's exponentials overflow."""
    one, other = op.promoted(one, other, to_real=True)
    return op("Max", one, other) + _softplus(op, op("Where", one.equals(other), 0, -abs(one - other)))


@translates("logaddexp2")
def logaddexp2(op: Builder, one: Tensor, other: Tensor) -> Tensor:
    return logaddexp(op, one * math.log(2), other * math.log(2)) / math.log(2)


@translates("logcumsumexp.default")
def logcumsumexp(op: Builder, x: Tensor, axis: int) -> Tensor:
    """A scan that doubles its reach at each step. The exporter's one shift for a whole row underflows."""
    for step in range(((x.sizes[axis] or _HALF_WORD) - 1).bit_length() if x.rank else 0):
        later = logaddexp(op, x.sliced(axis, 2**step), x.sliced(axis, 0, -(2**step)))
        x = op("Concat", x.sliced(axis, 0, 2**step), later, axis=axis)
    return x


@translates("add.Tensor")
def add(op: Builder, one: Any, other: Any, *_: Any) -> Any:
    """The sum of two masks is their union, and ONNX cannot add them."""
    are_masks = all(isinstance(each, Tensor) and each.known_dtype == torch.bool for each in (one, other))
    return one | other if are_masks else op.stock()


@translates("sum.dim_IntList")
def sum_(op: Builder, x: Any, axes: Any = None, keep: bool = False, dtype: Any = None) -> Any:
    """ONNX Runtime adds int64 as doubles, so the high and the low half are added apart."""
    if not (isinstance(x, Tensor) and x.dtype == torch.int64 and axes and isinstance(axes, list)):
        return op.stock()
    if dtype not in (None, -1) or op.operand_of(x, "Cast"):
        return op.stock()
    high = x / _HALF_WORD
    return high.reduced("ReduceSum", axes, keep) * _HALF_WORD + (x - high * _HALF_WORD).reduced("ReduceSum", axes, keep)


@translates("pow.Tensor_Scalar")
def power(op: Builder, x: Any, exponent: Any) -> Any:
    """ONNX Runtime raises integers to most powers as doubles."""
    is_whole = isinstance(x, Tensor) and x.known_dtype == torch.int64 and type(exponent) is int
    return math.prod([x] * (exponent - 1), start=x) if is_whole and 0 < exponent < _WORD_BITS else op.stock()


@translates("cumsum", only_torchscript=True)
def cumsum(op: Builder, x: Tensor, _axis: Any, dtype: Any = None) -> Any:
    return op.stock({0: x.to(torch.int64)} if dtype is None and not x.dtype.is_floating_point else None)


@translates("any", only_torchscript=True)
def any_(op: Builder, x: Any, *_: Any) -> Any:
    """The exporter adds the elements as integers, so that 1 and -1 cancel and 0.5 does not count."""
    return op.stock({0: x.to(torch.bool)} if isinstance(x, Tensor) and x.dtype != torch.bool else None)


@translates("cdist", "_cdist_forward")
def cdist(op: Builder, one: Tensor, other: Tensor, power: float, *_: Any) -> Tensor:
    """The TorchScript exporter computes the Euclidean distance whatever the power."""
    if power == 2 and max(one.sizes[-2] or 0, other.sizes[-2] or 0) > 25:  # PyTorch multiplies matrices from here.
        flipped = op("Transpose", other, perm=[*range(other.rank - 2), other.rank - 1, other.rank - 2])
        squares = (one * one).reduced("ReduceSum", [-1], True) + (flipped * flipped).reduced("ReduceSum", [-2], True)
        return op("Sqrt", op("Relu", squares - op("MatMul", one, flipped) * 2))
    gaps = abs(one.unsqueezed(-2) - other.unsqueezed(-3))
    if power == 0:
        return (gaps > 0).to(one.dtype).reduced("ReduceSum", [-1])
    if reduction := {1: "ReduceSum", 2: "ReduceL2", math.inf: "ReduceMax"}.get(power):
        return gaps.reduced(reduction, [-1])
    return op("Pow", op("Pow", gaps, power).reduced("ReduceSum", [-1]), 1 / power)


@translates("hypot")
def hypot(op: Builder, one: Any, other: Any) -> Tensor:
    one, other = op.promoted(one, other, to_real=True)
    larger, smaller = op("Max", abs(one), abs(other)), op("Min", abs(one), abs(other))
    ratio = op("Where", larger.equals(smaller), 1, smaller / larger)
    return larger * op("Sqrt", ratio * ratio + 1)


@translates("threshold", only_torchscript=True)
def threshold(op: Builder, x: Tensor, limit: Any, value: Any) -> Any:
    return op.stock() if limit == value == 0 else op("Where", (x < limit) | x.equals(limit), value, x)


def _ignoring_nan(operator: str, op: Builder, one: Any, other: Any) -> Tensor:
    one, other = op.promoted(one, other)
    if not one.dtype.is_floating_point:
        return op(operator, one, other)
    return op("Where", op("IsNaN", one), other, op("Where", op("IsNaN", other), one, op(operator, one, other)))


def _direct(operator: str, op: Builder, x: Any) -> Tensor:
    return op(operator, op.real(x))


for _name in ("max", "min"):
    translates(f"f{_name}")(functools.partial(_ignoring_nan, _name.title()))
for _name in ("acosh", "asinh", "atanh", "cosh", "sinh"):
    translates(_name, only_torchscript=True)(functools.partial(_direct, _name.title()))
