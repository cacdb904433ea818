"""Discrete Fourier transforms, as products of matrices wherever their length is fixed, since TensorRT has no DFT.

The attributes of `Fourier(signal, length?)`:

    axis, rank      The axis to transform, counted from 0, and the number of axes.
    size            The input's size along it, if that is fixed.
    length          The transform's length, if that is fixed; a free one is the second input. The signal is cut or
                    padded to suit it. With neither, it is the signal's own size.
    inverse         Whether the exponent is positive.
    onesided        Whether the spectrum has only the first length // 2 + 1 bins. Of such an inverse, only the real
                    part has a meaning.
    power           The result is divided by the length to this power.
"""

import math

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.errors import ExportError
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.passes.complex_numbers.pairs import Pair, Writer

_LONGEST_IN_ONE_STEP = 1024  # Its matrix for a real signal takes 4 MB.
_LARGEST_FACTOR = 2048
_DFT_SINCE, _DFT_AXIS_IS_AN_INPUT_SINCE = 17, 20

Size = int | ir.Value  # A free one is a vector with one entry.


def fourier(op: Writer, signal: Pair, length: Pair | None = None) -> Pair:
    """The transform that the writer's node asks for."""
    axis, rank = (op.place.attributes[name].as_int() for name in ("axis", "rank"))
    swapped = [{axis: rank - 1, rank - 1: axis}.get(at, at) for at in range(rank)]

    def swap(z: Pair) -> Pair:
        return z if axis == rank - 1 else z.each("Transpose", perm=swapped)

    return swap(_Transform(op, rank).along_the_last_axis(swap(signal), length.real if length else None))


class _Transform:
    """One transform's settings, and its three forms."""

    def __init__(self, op: Writer, rank: int) -> None:
        attributes = op.place.attributes
        self._op, self._rank, self._size = op, rank, attributes.get_int("size")
        self._is_inverse, self._is_onesided = (bool(attributes.get_int(name)) for name in ("inverse", "onesided"))
        self._power = attributes["power"].as_float()

    def along_the_last_axis(self, signal: Pair, free_length: ir.Value | None) -> Pair:
        op, size = self._op, self._size or self._last_size(signal)
        length = op.place.attributes.get_int("length") or size
        if free_length is not None:
            length = op("Reshape", op("Cast", free_length, to=ir.DataType.INT64), [1])
        bins: Size = length
        if self._is_onesided:
            bins = length // 2 + 1 if isinstance(length, int) else op("Add", op("Div", length, [2]), [1])
        signal = self._resized(signal, size, bins if self._is_inverse else length)
        if isinstance(length, int) and isinstance(bins, int) and _is_one_step(length):
            settings = (length, bins, self._is_inverse, length**-self._power)
            return signal if length == 1 else signal @ op.table(_matrix, *settings)
        if self._is_onesided and self._is_inverse:
            counts = op("Where", self._is_its_own_mirror(length, bins), 1, 2)
            signal = self._resized(signal.each("Mul", counts), bins, length)
        if isinstance(length, int) and length // _small_factor(length) <= _LARGEST_FACTOR:
            spectrum = self._in_two_steps(signal, length)
        else:
            spectrum = self._by_dft(signal, length)
        if self._is_inverse or not self._is_onesided:
            return spectrum
        # Rounding must not give the real bins an imaginary part, whose sign would choose between angles of π and -π.
        real, imaginary = self._resized(spectrum, length, bins).parts
        return Pair(op, real, op("Where", self._is_its_own_mirror(length, bins), 0, imaginary))

    def _last_size(self, signal: Pair) -> ir.Value:
        return self._op("Gather", self._op("Shape", signal.real), [self._rank - 1])

    def _resized(self, signal: Pair, size: Size, wanted: Size) -> Pair:
        """The signal cut, or padded with zeros at its end."""
        op, untouched = self._op, [0] * (2 * self._rank - 1)
        if size == wanted:
            return signal
        if isinstance(size, int) and isinstance(wanted, int) and size < wanted:
            return signal.each("Pad", [*untouched, wanted - size])
        cut = signal.each("Slice", [0], _vector(wanted), [self._rank - 1])
        if isinstance(size, int) and isinstance(wanted, int):
            return cut
        return cut.each("Pad", op("Concat", untouched, op("Sub", _vector(wanted), self._last_size(cut)), axis=0))

    def _is_its_own_mirror(self, length: Size, bins: Size) -> ir.Value:
        """A mask of the first bin, and of the last if the length is even."""
        op = self._op
        numbers = op("Range", np.array(0), op("Gather", _vector(bins), np.array(0)), np.array(1))
        return op("Equal", op("Mod", op("Add", numbers, numbers), _vector(length)), [0])

    def _in_two_steps(self, signal: Pair, length: int) -> Pair:
        """One level of Cooley and Tukey's algorithm: the signal as a matrix, transformed by columns and by rows."""
        op, rank, rows, is_inverse = self._op, self._rank, _small_factor(length), self._is_inverse
        columns, leading = length // rows, [0] * (rank - 1)
        by_columns = op.table(_matrix, rows, rows, is_inverse, 1) @ signal.each("Reshape", [*leading, rows, columns])
        turned = by_columns * op.table(_roots_of_unity, rows, columns, length, is_inverse)
        by_rows = turned @ op.table(_matrix, columns, columns, is_inverse, length**-self._power)
        return by_rows.each("Transpose", perm=[*range(rank - 1), rank, rank - 1]).each("Reshape", [*leading, length])

    def _by_dft(self, signal: Pair, length: Size) -> Pair:
        """ONNX's own operator. In float32, ONNX Runtime's loses digits unless the length is a power of two."""
        op, axis = self._op, self._rank
        if op.opset < _DFT_SINCE:
            raise ExportError(
                "invalid_options",
                f"Opset {op.opset} is too old for a Fourier transform whose length is free, or is not a product "
                f"of two factors of at most {_LARGEST_FACTOR}.",
                f"Ask for opset {_DFT_SINCE} or later, or leave `opset` out.",
                suggested_options=[{"opset": _DFT_SINCE}],
            )
        stacked = op("Concat", *(op("Unsqueeze", part, [0, -1]) for part in signal.parts), axis=-1)
        wide = op("Cast", stacked, to=ir.DataType.DOUBLE)
        if op.opset < _DFT_AXIS_IS_AN_INPUT_SINCE:
            spectrum = op("DFT", wide, axis=axis, inverse=int(self._is_inverse))
        else:  # By default it is the last axis but one.
            spectrum = op("DFT", wide, inverse=int(self._is_inverse))
        scale = op("Pow", op("Cast", _vector(length), to=op.dtype), self._is_inverse - self._power)
        scaled = op("Mul", op("Cast", op("Squeeze", spectrum, [0]), to=op.dtype), scale)
        return Pair(op, *(op("Gather", scaled, np.array(part), axis=-1) for part in (0, 1)))


def _vector(size: Size) -> ir.Value | list[int]:
    return [size] if isinstance(size, int) else size


def _small_factor(length: int) -> int:
    return next(factor for factor in range(math.isqrt(length), 0, -1) if length % factor == 0)


def _is_one_step(length: int) -> bool:
    return length <= (_LARGEST_FACTOR if _small_factor(length) == 1 else _LONGEST_IN_ONE_STEP)


def _matrix(length: int, bins: int, is_inverse: bool, scale: float) -> Array:
    """The transform as a matrix on the right. In the inverse of half a spectrum, a bin stands for its mirror too."""
    if not is_inverse:
        return _roots_of_unity(length, bins, length, is_inverse) * scale
    counts = np.where(length - np.arange(bins) < bins, 1, 2)
    counts[0] = 1
    return _roots_of_unity(bins, length, length, is_inverse) * scale * counts[:, None]


def _roots_of_unity(rows: int, columns: int, length: int, is_inverse: bool) -> Array:
    """exp(±2πi · row · column / length), with exact zeros on the axes."""
    roots = np.exp((2j if is_inverse else -2j) * np.pi * np.arange(length) / length).round(15)
    return np.asarray(roots[np.outer(np.arange(rows), np.arange(columns)) % length])
