"""The short-time Fourier transform and its inverse.

Frames are cut and joined in blocks of one hop, which needs no convolution, and so suits every type and length.
"""

import math
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.translations.builder import END, Builder, Tensor, translates
from modelkiln.conversion.sources.pytorch.translations.fourier.parts import (
    swap_last_axes,
    to_last_axis,
    translates_twins,
)
from modelkiln.conversion.sources.pytorch.translations.fourier.transforms import fourier

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}


@translates_twins("stft")
def stft(op: Builder, x: Tensor, length: Any, hop: Any, width: Any, window: Tensor | None, *rest: Any) -> Tensor:
    """`torch.stft` pads the signal itself. Only the operator's other overload has `center` and `pad_mode`."""
    is_centred, mode = rest[:-4] or (False, "constant")
    is_normalised, is_onesided, is_complex, is_aligned = rest[-4:]
    (length, hop, width), rank = _frame_sizes(op, length, hop, width), x.rank
    if margin := length // 2 if is_centred else (length - width) // 2 if is_aligned else 0:
        if mode not in _PAD_MODES:
            op.refuse(f"it pads in the mode {mode}")
        x = op("Pad", x, [*[0] * (rank - 1), margin] * 2, mode=_PAD_MODES[mode])
    frames = _frames(x, rank, length, hop) * _centred(op, window, x.dtype, length, width)
    settings = {"is_inverse": False, "is_onesided": is_onesided is not False}
    spectra = fourier(_with_rows_of(frames, rank + 1, length), [-1], [length], is_normalised / 2, **settings)
    result = swap_last_axes(spectra, rank + 1)
    return result if is_complex else to_last_axis(op, result)


@translates_twins("istft")
def istft(op: Builder, z: Tensor, length: Any, hop: Any, width: Any, window: Tensor | None, *rest: Any) -> Tensor:
    """For a real result, PyTorch reads only the first half of a whole spectrum."""
    is_centred, is_normalised, _is_onesided, wanted, is_complex = rest
    (length, hop, width), rank = _frame_sizes(op, length, hop, width), z.rank
    spectra = _with_rows_of(swap_last_axes(z, rank), rank, z.sizes[-2])
    frames = fourier(spectra, [-1], [length], 1 - is_normalised / 2, is_inverse=True, is_onesided=not is_complex)
    weights = _centred(op, window, z.dtype, length, width)
    signal = _overlapped(frames * weights, rank, length, hop)
    envelope = _overlapped(op("Expand", weights * weights, op.vector(z.size(-1), length)), 2, length, hop)
    start = length // 2 if is_centred else 0
    end = (-start or END) if wanted is None else wanted + start
    result = signal.sliced(-1, start, end) / envelope.sliced(-1, start, end)
    if wanted is None:
        return result
    return op.with_rank(op("Pad", result, op.vector(*[0] * (2 * rank - 3), -result.size(-1) + wanted)), rank - 1)


@translates("unfold", only_torchscript=True)
def unfold(op: Builder, x: Tensor, axis: Any, length: Any, hop: Any) -> Any:
    """The exporter cuts frames only from a fixed size, with a node for each."""
    if not x.rank or not all(isinstance(each, int) for each in (axis, length, hop)):
        return op.stock()
    axis, last = axis % x.rank, x.rank - 1
    if axis == last:
        return _frames(x, x.rank, length, hop)
    frames = _frames(op("Transpose", x, perm=[*range(axis), *range(axis + 1, x.rank), axis]), x.rank, length, hop)
    return op("Transpose", frames, perm=[*range(axis), last, *range(axis, last), x.rank])


def _frame_sizes(op: Builder, length: Any, hop: Any, width: Any) -> tuple[int, int, int]:
    """The length of the transform, the hop, and the width of the window."""
    if any(isinstance(each, Tensor) for each in (length, hop, width)):
        op.refuse("its n_fft, hop_length or win_length depends on the input")
    return length, hop or length // 4, width or length


def _centred(op: Builder, window: Tensor | None, dtype: torch.dtype, length: int, width: int) -> Tensor:
    """The window in the middle of a frame."""
    before = (length - width) // 2
    weights = op.constant([1] * width, dtype) if window is None else window.to(dtype)
    return weights if width == length else op("Pad", weights, [before, length - width - before])


def _with_rows_of(x: Tensor, rank: int, size: int | None) -> Tensor:
    """The tensor with its rank and its last size stated."""
    return Tensor(x.op, x.raw, x.dtype, [*(x.op.inferred(x).known_sizes or [None] * rank)[:-1], size])


def _padded(x: Tensor, rank: int, axis: int, count: int) -> Tensor:
    """The tensor with zeros after its end. The axis counts from the back."""
    return x.op("Pad", x, [count * (at == axis) for at in range(-2 * rank, 0)]) if count else x


def _frames(x: Tensor, rank: int, length: int, hop: int) -> Tensor:
    """[..., samples] as [..., frames, length]."""
    op, count, leading = x.op, math.ceil(length / hop), [0] * (rank - 1)
    padded = _padded(x, rank, -1, count * hop - length)
    total = padded.size(-1) / hop
    blocks = op("Reshape", padded.sliced(-1, 0, total * hop), [*leading, -1, hop])
    places = op.count_to(total - (count - 1)).unsqueezed(1) + list(range(count))
    frames = op("Reshape", op("Gather", blocks, places, axis=rank - 1), [*leading, -1, count * hop])
    return frames if count * hop == length else frames.sliced(-1, 0, length)


def _overlapped(frames: Tensor, rank: int, length: int, hop: int) -> Tensor:
    """The sum of [..., frames, length], each a hop later than the last, as [..., samples]."""
    op, count, leading = frames.op, math.ceil(length / hop), [0] * (rank - 2)
    surplus = count * hop - length
    blocks = op("Reshape", _padded(frames, rank, -1, surplus), [*leading, -1, count, hop])
    rows = _padded(op("Transpose", blocks, perm=[*range(rank - 2), rank - 1, rank - 2, rank]), rank + 1, -2, count)
    # Read again with rows that are one block shorter, each row is a block later than the one above it.
    skewed = op("Reshape", op("Reshape", rows, [*leading, -1]).sliced(-1, 0, -count * hop), [*leading, count, -1])
    signal = skewed.reduced("ReduceSum", [rank - 2])
    return signal.sliced(-1, 0, -surplus) if surplus else signal
