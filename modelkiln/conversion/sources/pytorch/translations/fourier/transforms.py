"""The functions of `torch.fft`, and the three operators that a decomposed program has in their place."""

import functools
from collections.abc import Sequence
from typing import Any

from modelkiln.conversion.sources.pytorch.translations.builder import Builder, Tensor, translates
from modelkiln.conversion.sources.pytorch.translations.fourier.parts import complex_op, translates_twins

Length = int | Tensor | None  # None is the signal's own size.


def fourier(
    x: Tensor, axes: Sequence[int], lengths: Sequence[Length], power: float, *, is_inverse: bool, is_onesided: bool
) -> Tensor:
    """A transform along each axis, divided by its length to this power. Only the last can have half a spectrum."""
    steps = [(axis % x.rank, length, False) for axis, length in zip(axes, lengths, strict=True)]
    steps[-1] = (*steps[-1][:2], is_onesided)
    for axis, length, is_half in steps if is_inverse else reversed(steps):
        x = _along(x, axis, length, power, is_inverse, is_half)
    return complex_op("Real", x.op, x) if is_inverse and is_onesided else x


def _along(x: Tensor, axis: int, length: Length, power: float, is_inverse: bool, is_onesided: bool) -> Tensor:
    op, sizes = x.op, list(x.sizes)
    length = sizes[axis] if length is None else length
    fixed = {"size": sizes[axis], "length": length}
    sizes[axis] = (length // 2 + 1 if is_onesided and not is_inverse else length) if isinstance(length, int) else None
    return complex_op(
        "Fourier",
        op,
        x,
        *([length] if isinstance(length, Tensor) else []),
        sizes=sizes,
        **{name: size for name, size in fixed.items() if isinstance(size, int)},
        axis=axis,
        rank=len(sizes),
        inverse=int(is_inverse),
        onesided=int(is_onesided),
        power=float(power),
    )


def _named(name: str, op: Builder, given: Tensor, lengths: Any, axes: Any, norm: str | None) -> Tensor:
    """Any of `fft`, `rfft`, `hfft` and their inverses. `hfft` is `irfft` of the conjugate, but for its scale."""
    x = op.real(given)
    if name.endswith("fft"):
        lengths, axes = [lengths], [axes]
    elif axes is None:
        axes = range(-len(lengths), 0) if lengths else range(x.rank)
    lengths = [None if length == -1 else length for length in lengths or [None] * len(axes)]
    is_hermitian, is_onesided, is_backward = "h" in name, "h" in name or "r" in name, name.startswith("i")
    is_inverse = is_backward != is_hermitian
    if is_inverse and is_onesided and lengths[-1] is None:
        lengths[-1] = ((x.sizes[axes[-1]] or x.size(axes[-1])) - 1) * 2
    power = 0.5 if norm == "ortho" else is_backward != (norm == "forward")
    if is_hermitian and is_inverse:
        x = complex_op("Conj", op, x, sizes=x.sizes)
    result = fourier(x, axes, lengths, power, is_inverse=is_inverse, is_onesided=is_onesided)
    return complex_op("Conj", op, result) if is_hermitian and not is_inverse else result


for _name in (kind + count for kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft") for count in ("", "2", "n")):
    translates_twins(f"fft_{_name}")(functools.partial(_named, _name))


@translates_twins("_fft_r2c")
def real_to_complex(_op: Builder, x: Tensor, axes: list[int], roots: int, is_onesided: bool) -> Tensor:
    return fourier(x, axes, [None] * len(axes), roots / 2, is_inverse=False, is_onesided=is_onesided)


@translates_twins("_fft_c2c")
def complex_to_complex(_op: Builder, z: Tensor, axes: list[int], roots: int, is_forward: bool) -> Tensor:
    return fourier(z, axes, [None] * len(axes), roots / 2, is_inverse=not is_forward, is_onesided=False)


@translates_twins("_fft_c2r")
def complex_to_real(_op: Builder, z: Tensor, axes: list[int], roots: int, length: Length) -> Tensor:
    return fourier(z, axes, [*[None] * (len(axes) - 1), length], roots / 2, is_inverse=True, is_onesided=True)


def _shifted(rounding: int, op: Builder, x: Tensor, axes: list[int] | None) -> Tensor:
    """Swap the halves of some axes. `rounding` is 1 if the middle of an odd size belongs to the first half."""
    result = x
    for axis in range(x.rank) if axes is None else axes:
        size = x.sizes[axis]
        middle = (x.size(axis) + rounding) / 2 if size is None else (size + rounding) // 2
        result = op("Concat", result.sliced(axis, middle), result.sliced(axis, 0, middle), axis=axis)
    return result


translates("fft_fftshift")(functools.partial(_shifted, 1))
translates("fft_ifftshift")(functools.partial(_shifted, 0))
