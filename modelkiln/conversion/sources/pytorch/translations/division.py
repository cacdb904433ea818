"""Rounded division and remainders. The exporters round negatives the wrong way, or divide integers as floats."""

from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.translations.builder import Builder, Tensor, translates


@translates("div.Tensor_mode", "div.Scalar_mode")
def divide(op: Builder, one: Any, other: Any, rounding: str | None = None) -> Any:
    if rounding == "floor":
        return floor_divide(op, one, other)
    if rounding == "trunc":
        one, other = op.promoted(one, other)
        return trunc(op, one / other)
    return op.stock()


@translates("floor_divide", "floordiv")
def floor_divide(op: Builder, dividend: Any, divisor: Any) -> Tensor:
    """The quotient follows from the remainder, as in Python: 1 // 0.1 is 9."""
    one, other = op.promoted(dividend, divisor)
    if one.dtype.is_floating_point:
        rest = op("Mod", one, other, fmod=1)
        quotient = op("Round", (one - rest) / other) - _has_the_wrong_sign(rest, other).to(one.dtype)
        return op("Where", other.equals(0), one / other, quotient)
    if isinstance(divisor, int) and divisor > 0 and _is_a_size(op, one):
        return one / other
    return (one - op("Mod", one, other)) / other


@translates("remainder")
def remainder(op: Builder, one: Any, other: Any) -> Tensor:
    one, other = op.promoted(one, other)
    if not one.dtype.is_floating_point:
        return op("Mod", one, other)
    rest = op("Mod", one, other, fmod=1)
    return op("Where", _has_the_wrong_sign(rest, other), rest + other, rest)


@translates("fmod")
def fmod(op: Builder, one: Any, other: Any) -> Tensor:
    one, other = op.promoted(one, other)
    return op("Mod", one, other, fmod=1) if one.dtype.is_floating_point else one - one / other * other


@translates("trunc", only_torchscript=True)
def trunc(op: Builder, x: Tensor) -> Tensor:
    return op("Where", x < 0, op("Ceil", x), op("Floor", x)) if x.dtype.is_floating_point else x


@translates("frac", only_torchscript=True)
def frac(op: Builder, x: Tensor) -> Tensor:
    return x - trunc(op, x)


@translates("__rshift__", "bitwise_right_shift")
def shift_right(op: Builder, x: Any, bits: Any) -> Tensor:
    return floor_divide(op, x, _power_of_two(op, bits))


@translates("__lshift__", "bitwise_left_shift")
def shift_left(op: Builder, x: Any, bits: Any) -> Tensor:
    return op("Mul", *op.promoted(x, _power_of_two(op, bits)))


def _power_of_two(op: Builder, bits: Any) -> Any:
    if not isinstance(bits, Tensor):
        return 2**bits
    return op("Gather", op.constant([2**at for at in range(63)], torch.int64), bits.to(torch.int64)).to(bits.dtype)


def _has_the_wrong_sign(rest: Tensor, divisor: Tensor) -> Tensor:
    return ~rest.equals(0) & ((rest < 0) ^ (divisor < 0))


def _is_a_size(op: Builder, tensor: Tensor) -> bool:
    shape = op.operand_of(tensor, "Gather")
    return bool(op.operand_of(shape or op.operand_of(tensor, "Squeeze") or tensor, "Shape"))
