"""A complex tensor as two real ones, and its arithmetic."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.tensors import Array


@dataclass(frozen=True)
class Writer:
    """A maker of the nodes that replace one node. A number among their operands becomes a constant of `dtype`."""

    editor: GraphEditor
    place: ir.Node
    dtype: ir.DataType
    opset: int
    tables: dict[Hashable, tuple[ir.Value, ir.Value]]  # The model's complex constants, by what they were made from.

    def __call__(self, operator: str, *operands: ir.Value | Array | list[int] | float, **attributes: Any) -> ir.Value:
        inputs = [np.array(each, self.dtype.numpy()) if isinstance(each, int | float) else each for each in operands]
        return self.editor.before(self.place, operator, *inputs, **attributes)

    def constant(self, content: Array) -> "Pair":
        real, imaginary = (np.array(part, self.dtype.numpy()) for part in (content.real, content.imag))
        return Pair(self, self.editor.constant(real), self.editor.constant(imaginary))

    def table(self, make: Callable[..., Array], *arguments: Hashable) -> "Pair":
        """A complex constant that is stored once, however many nodes ask for it."""
        key = (make, self.dtype, *arguments)
        if key not in self.tables:
            self.tables[key] = self.constant(make(*arguments)).parts
        return Pair(self, *self.tables[key])


@dataclass(frozen=True)
class Pair:
    """The real and the imaginary part of a tensor, which have one shape. An imaginary part of None is zero."""

    op: Writer
    real: ir.Value
    imaginary: ir.Value | None = None

    @property
    def parts(self) -> tuple[ir.Value, ir.Value]:
        if self.imaginary is not None:
            return self.real, self.imaginary
        if (source := self.real.producer()) is not None and source.op_type == "SequenceEmpty":
            return self.real, self.real
        return self.real, self.op("Expand", 0, self.op("Shape", self.real))

    def each(self, operator: str, *operands: ir.Value | Array | list[int] | float, **attributes: Any) -> "Pair":
        """Apply an operator that is linear in its first input."""
        parts = (part for part in (self.real, self.imaginary) if part is not None)
        return Pair(self.op, *(self.op(operator, part, *operands, **attributes) for part in parts))

    def conjugate(self) -> "Pair":
        return self if self.imaginary is None else Pair(self.op, self.real, self.op("Neg", self.imaginary))

    def times_i(self) -> "Pair":
        return Pair(self.op, self.op("Neg", self.parts[1]), self.real)

    def __add__(self, other: "Pair") -> "Pair":
        return Pair(self.op, *(self.op("Add", *both) for both in zip(self.parts, other.parts, strict=True)))

    def __mul__(self, other: "Pair") -> "Pair":
        return product([self, other], lambda *parts: self.op("Mul", *parts))

    def __matmul__(self, other: "Pair") -> "Pair":
        return product([self, other], lambda *parts: self.op("MatMul", *parts))

    def __truediv__(self, other: "Pair") -> "Pair":
        if other.imaginary is None:
            return self.each("Div", other.real)
        # Scaling keeps the divisor's square from leaving the range of its type.
        size = self.op("Add", *other.each("Abs").parts)
        scaled = other.each("Div", size)
        return (self * scaled.conjugate()).each("Div", self.op("Mul", scaled.power(), size))

    def power(self) -> ir.Value:
        """The square of the magnitude."""
        return self.op("Add", *(self.op("Mul", part, part) for part in self.parts))

    def magnitude(self) -> ir.Value:
        return self.op("Abs", self.real) if self.imaginary is None else self.op("Sqrt", self.power())

    def angle(self) -> ir.Value:
        """The argument. As in C, the sign of a zero decides between π and -π."""
        op, (x, y) = self.op, self.parts

        def is_negative(part: ir.Value) -> ir.Value:
            return op("Less", op("Add", part, op("Reciprocal", part)), 0)

        slope = op("Where", op("Equal", y, 0), 0, op("Abs", op("Div", y, x)))
        acute = op("Cast", op("Atan", op("Cast", slope, to=ir.DataType.FLOAT)), to=op.dtype)  # It takes no wider type.
        upper = op("Where", is_negative(x), op("Sub", math.pi, acute), acute)
        return op("Where", is_negative(y), op("Neg", upper), upper)

    def exp(self) -> "Pair":
        return polar(self.op, self.op("Exp", self.real), self.parts[1])

    def log(self) -> "Pair":
        return Pair(self.op, self.op("Log", self.magnitude()), self.angle())


def polar(op: Writer, magnitude: ir.Value, angle: ir.Value) -> Pair:
    return Pair(op, op("Cos", angle), op("Sin", angle)).each("Mul", magnitude)


def product(factors: Sequence[Pair], multiply: Callable[..., ir.Value]) -> Pair:
    """Multiply out a function that is linear in each factor. It is called with one part of each."""
    op, sums = factors[0].op, dict[int, ir.Value]()
    choices = [[(0, each.real), *([] if each.imaginary is None else [(1, each.imaginary)])] for each in factors]
    for choice in itertools.product(*choices):
        term = multiply(*(part for _, part in choice))
        is_negative, place = divmod(sum(is_imaginary for is_imaginary, _ in choice) % 4, 2)
        # The first term of either part has at most one factor of i, so it is positive.
        sums[place] = op("Sub" if is_negative else "Add", sums[place], term) if place in sums else term
    return Pair(op, sums[0], sums.get(1))
