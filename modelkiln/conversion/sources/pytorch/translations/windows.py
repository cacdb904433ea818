"""Convolution, pooling and nearest-neighbour resizing."""

import functools
import math
from fractions import Fraction
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.translations.builder import Builder, Tensor, translates

_EXACT_FACTORS = {*range(1, 9), 16, 32}  # For these, float32 takes PyTorch and Resize to the same pixels.
_SMALL_IMAGE = 128  # Up to this height plus width, PyTorch's kernel ignores a scale that keeps or doubles a size.
_LIKELY_SIZES = range(1, 2**14)


@translates("_convolution_mode", "conv1d", "conv2d", "conv3d", only_torchscript=True)
def convolution(op: Builder, x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Any:
    """ONNX Runtime refuses automatic padding with dilation."""
    _, padding, dilations, groups = settings
    if padding != "same" or max(dilations) == 1 or None in weight.sizes:
        return op.stock()
    dilations, kernel = _for_each(dilations, weight.rank - 2), weight.sizes[2:]
    spans = [step * ((size or 1) - 1) for step, size in zip(dilations, kernel, strict=True)]
    pads = [*(span // 2 for span in spans), *(span - span // 2 for span in spans)]
    return op("Conv", x, weight, *filter(None, [bias]), pads=pads, dilations=dilations, group=groups)


def average_pool(rank: int, op: Builder, x: Tensor, kernel: Any, strides: Any, padding: Any, *settings: Any) -> Any:
    """The exporters ignore `divisor_override`."""
    rounds_up, _, divisor = settings
    if divisor is None:
        return op.stock()
    if rounds_up or x.rank != rank + 2:
        op.refuse("it has `divisor_override` with `ceil_mode`, or without a batch")
    kernel, strides, padding = (_for_each(sizes, rank) for sizes in (kernel, strides or kernel, padding or 0))
    mean = op("AveragePool", x, kernel_shape=kernel, strides=strides, pads=padding * 2, count_include_pad=1)
    return mean * (math.prod(kernel) / divisor)


def nearest(rank: int, offset: float, op: Builder, x: Tensor, sizes: Any, *scales: Any) -> Tensor:
    """Gather the pixels that PyTorch's float32 arithmetic picks. Resize divides where it multiplies, and differs."""
    factors: Any = scales[0] if isinstance(scales[0], list) else scales if len(scales) == rank else [None] * rank
    if any(isinstance(factor, Tensor) for factor in factors):
        op.refuse("its scale is computed by the model")
    known = x.known_sizes[-rank:] if x.known_sizes else [None] * rank
    targets = [None] * rank if sizes is None else size_entries(op, sizes, rank)
    whole = [_whole_factor(*entry) for entry in zip(known, targets, factors, strict=True)]
    if all(whole):
        steps = op.constant([1, 1, *whole], torch.float32)
        region = None if op.opset >= 13 else op.constant([], torch.float32)
        settings = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return op("Resize", x, region, steps, **settings)
    own = [op.typed(size or x.size(axis), torch.int64) for axis, size in enumerate(known, 2)]
    new = [
        _scaled(size, factor) if target is None else op.typed(target, torch.int64)
        for size, target, factor in zip(own, targets, factors, strict=True)
    ]
    for axis, (size, target, factor) in enumerate(zip(own, new, factors, strict=True), 2):
        step = op.constant(1 / factor, torch.float32) if factor else size.to(torch.float32) / target.to(torch.float32)
        places = op.count_to(target)
        picked = op("Floor", (places.to(torch.float32) + offset) * step).to(torch.int64)
        if factor and rank == 2 and not offset:
            is_plain = (target.equals(size) | target.equals(size * 2)) & (new[0] + new[1] < _SMALL_IMAGE + 1)
            picked = op("Where", is_plain, places * size / target, picked)
        x = op("Gather", x, op("Where", picked < size, picked, size - 1), axis=axis)
    return op.with_rank(x, rank + 2)


def _whole_factor(own: int | None, target: Any, factor: float | None) -> float | None:
    if factor is None and own and isinstance(target, int):
        factor = target / own
    return factor if factor in _EXACT_FACTORS else None


def _scaled(size: Tensor, factor: float) -> Tensor:
    """PyTorch rounds down a product of doubles. A ratio of integers spares TensorRT those, where it gives the same."""
    ratio = Fraction(factor).limit_denominator()
    if all(int(each * factor) == each * ratio.numerator // ratio.denominator for each in _LIKELY_SIZES):
        return size * ratio.numerator / ratio.denominator
    return (size.to(torch.float64) * factor).to(torch.int64)


def _for_each(sizes: Any, rank: int) -> list[Any]:
    entries = sizes if isinstance(sizes, list) else [sizes]
    return entries * rank if len(entries) == 1 else entries


def size_entries(op: Builder, sizes: Any, rank: int) -> list[Any]:
    """An output size as one number or tensor for each axis."""
    if isinstance(sizes, Tensor):  # A script's list, which may have been built as it ran.
        return [op("SequenceAt" if sizes.known_dtype is None else "Gather", _as_int64(sizes), at) for at in range(rank)]
    return _for_each(sizes, rank)


def _as_int64(sizes: Tensor) -> Tensor:
    return Tensor(sizes.op, sizes.raw, torch.int64)


for _rank in (1, 2, 3):
    translates(f"upsample_nearest{_rank}d")(functools.partial(nearest, _rank, 0.0))
    translates(f"_upsample_nearest_exact{_rank}d")(functools.partial(nearest, _rank, 0.5))
for _rank in (2, 3):
    translates(f"avg_pool{_rank}d")(functools.partial(average_pool, _rank))
