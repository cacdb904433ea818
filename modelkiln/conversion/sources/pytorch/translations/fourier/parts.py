"""Make complex tensors, and take them apart."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import onnx_ir as ir
import torch

from modelkiln.conversion.passes.complex_numbers import DOMAIN
from modelkiln.conversion.sources.pytorch.translations.builder import Builder, Tensor, translates

TWINS = "modelkiln"  # The namespace of the real-valued twins.

_Function = TypeVar("_Function", bound=Callable[..., Any])


def translates_twins(*operators: str) -> Callable[[_Function], _Function]:
    return translates(*(f"{TWINS}::{name}" for name in operators))


def complex_op(
    operator: str, op: Builder, *inputs: Tensor, sizes: Sequence[int | None] | None = None, **attributes: Any
) -> Tensor:
    """Add one of the operators that `ComplexToRealPass` takes. Its result has the first input's sizes by default."""
    part_type = int(ir.tensor(torch.empty(0, dtype=inputs[0].dtype)).dtype)
    sizes = op.inferred(inputs[0]).known_sizes if sizes is None else sizes
    return op.custom(DOMAIN, operator, inputs, attributes | {"dtype": part_type}, sizes)


@translates_twins("opaque")
def opaque(op: Builder, given: Any, rank: int | None, _noise: Tensor) -> Tensor:
    """The exporter's copy of a constant without axes is only a number."""
    x = given if isinstance(given, Tensor) else op.real(given)
    return x if rank is None else op.with_rank(x, rank)


@translates_twins("complex")
def from_parts(op: Builder, real: Any, imaginary: Any) -> Tensor:
    real, imaginary = op.real(real), op.real(imaginary)
    return complex_op("Complex", op, real, imaginary, sizes=op.inferred(real + imaginary).known_sizes)


@translates_twins("polar")
def polar(op: Builder, magnitude: Any, angle: Any) -> Tensor:
    magnitude, angle = op.promoted(magnitude, angle)
    return from_parts(op, magnitude * op("Cos", angle), magnitude * op("Sin", angle))


@translates_twins("view_as_complex", "view_as_complex_copy")
def from_last_axis(op: Builder, pairs: Tensor) -> Tensor:
    return from_parts(op, *(op("Gather", pairs, op.constant(part, torch.int64), axis=-1) for part in (0, 1)))


@translates_twins("view_as_real", "view_as_real_copy")
def to_last_axis(op: Builder, z: Tensor) -> Tensor:
    return op("Concat", *(complex_op(part, op, z).unsqueezed(-1) for part in ("Real", "Imag")), axis=-1)


@translates_twins("adjoint", "mH", "matrix_H")
def adjoint(op: Builder, z: Tensor) -> Tensor:
    return swap_last_axes(complex_op("Conj", op, z), z.rank)


@translates("sgn", only_torchscript=True)
def sgn(op: Builder, z: Tensor) -> Tensor:
    return op("Sign", z)


def swap_last_axes(x: Tensor, rank: int) -> Tensor:
    return x.op("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])


def _elementwise(operator: str, op: Builder, z: Any) -> Tensor:
    return complex_op(operator, op, op.real(z))


for _name in ("angle", "imag", "real"):
    translates_twins(_name)(functools.partial(_elementwise, _name.title()))
translates_twins("conj", "_conj", "conj_physical", "_conj_physical")(functools.partial(_elementwise, "Conj"))
