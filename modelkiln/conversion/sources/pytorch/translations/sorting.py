"""Stable sorts and medians, which the exporters lack. ONNX's TopK keeps equal elements in their order."""

import math
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.translations.builder import Builder, Tensor, translates

_STABLE_SETTINGS = 3  # `stable`, the axis and `descending`. The other overloads lack the first.


@translates("sort.stable")
def sort(op: Builder, x: Tensor, *settings: Any) -> Any:
    return _sorted(op, x, *settings[1:]) if len(settings) == _STABLE_SETTINGS else op.stock()


@translates("argsort.stable")
def argsort(op: Builder, x: Tensor, *settings: Any) -> Any:
    return _sorted(op, x, *settings[1:])[1] if len(settings) == _STABLE_SETTINGS else op.stock()


@translates("median.dim")
def median(op: Builder, x: Tensor, axis: int | None = None, keep: bool = False) -> Any:
    """Of two middle elements it is the lower, and where there is a NaN it is the first of those."""
    if axis is None:
        return median(op, op("Reshape", x, [-1]), 0)[0]
    middle = op.vector((x.size(axis) - 1) / 2)
    places = op("Gather", _sorted(op, x, axis, is_descending=False)[1], middle, axis=axis)
    if x.dtype.is_floating_point:
        gaps = op("IsNaN", x).to(torch.float32)
        first = Tensor(op, op("ArgMax", gaps, axis=axis).raw, torch.int64)
        places = op("Where", gaps.reduced("ReduceMax", [axis], keep=True) > 0, first, places)
    results = op("GatherElements", x, places, axis=axis), places
    return results if keep else tuple(op("Gather", each, op.constant(0, torch.int64), axis=axis) for each in results)


def _sorted(op: Builder, x: Tensor, axis: int, is_descending: bool) -> tuple[Tensor, Tensor]:
    """PyTorch takes NaN for the largest value, and TopK has no place for it."""
    keys = op("Where", op("IsNaN", x), math.inf, x) if x.dtype.is_floating_point else x.to(torch.int64)
    places = Tensor(op, op.top(keys.raw, op.vector(x.size(axis)).raw, axis, is_descending)[1], torch.int64)
    return op("GatherElements", x, places, axis=axis), places
