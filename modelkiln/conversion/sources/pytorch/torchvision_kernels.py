"""Plain implementations of torchvision's operators, which the original runs where torchvision is not available."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

_POOLING = "Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width"
_SCHEMAS = {
    "nms": "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
    "roi_align": f"({_POOLING}, int sampling_ratio, bool aligned) -> Tensor",
    "roi_pool": f"({_POOLING}) -> (Tensor, Tensor)",
    "deform_conv2d": (
        "(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h, SymInt stride_w, "
        "SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, SymInt groups, SymInt offset_groups, "
        "bool use_mask) -> Tensor"
    ),
}


@functools.cache
def register() -> None:
    for kernel, like_its_result in (
        (nms, lambda boxes, *_: boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)),
        (roi_align, _like_pooled),
        (roi_pool, lambda *given: (_like_pooled(*given), _like_pooled(*given).int())),
        (deform_conv2d, lambda x, weight, offset, *_: x.new_empty(x.size(0), weight.size(0), *offset.shape[2:])),
    ):
        name = f"torchvision::{kernel.__name__}"
        torch.library.define(name, _SCHEMAS[kernel.__name__])
        torch.library.impl(name, "cpu", torch.no_grad()(kernel))
        torch.library.register_fake(name, like_its_result)


def are_registered() -> bool:
    return register.cache_info().currsize > 0


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    if boxes.shape != (*scores.shape, 4) or scores.dim() != 1:
        raise ValueError("nms takes boxes of the shape [N, 4] and N scores.")
    areas, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), []
    waiting = scores.argsort(descending=True, stable=True)
    while len(waiting):
        best, waiting = waiting[0], waiting[1:]
        kept.append(int(best))
        sides = boxes[waiting, 2:].minimum(boxes[best, 2:]) - boxes[waiting, :2].maximum(boxes[best, :2])
        shared = sides.clamp(min=0).prod(1)
        waiting = waiting[~((shared / (areas[best] + areas[waiting] - shared)).double() > threshold)]
    return torch.tensor(kept, dtype=torch.int64)


def roi_align(x: Tensor, regions: Tensor, scale: float, rows: int, columns: int, ratio: int, aligned: bool) -> Tensor:
    def shares(start: Tensor, end: Tensor, bins: int, size: int) -> Tensor:
        """How much each pixel along one axis gives to each bin."""
        extent = end - start if aligned else (end - start).clamp(min=1)
        count = ratio if ratio > 0 else max(math.ceil(extent / bins), 0)
        step = extent / bins
        at = start + torch.arange(bins)[:, None] * step + (torch.arange(count) + 0.5) * step / count
        weights = (1 - (at.clamp(0, size - 1)[..., None] - torch.arange(size)).abs()).clamp(min=0)
        return (weights * ((at >= -1) & (at <= size))[..., None]).sum(1) / max(count, 1)

    result = _like_pooled(x, regions, scale, rows, columns)
    for number, region in enumerate(regions):
        left, top, right, bottom = region[1:] * scale - 0.5 * aligned
        down, across = shares(top, bottom, rows, x.size(2)), shares(left, right, columns, x.size(3))
        result[number] = down @ x[int(region[0])] @ across.T
    return result


def roi_pool(x: Tensor, regions: Tensor, scale: float, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """The second result serves only the gradient."""

    def spans(start: Tensor, end: Tensor, bins: int) -> list[slice]:
        edges = torch.arange(bins + 1) * ((end - start + 1).clamp(min=1) / bins)
        pairs = zip((start + edges[:-1].floor()).tolist(), (start + edges[1:].ceil()).tolist(), strict=True)
        return [slice(max(int(low), 0), max(int(high), 0)) for low, high in pairs]

    result = _like_pooled(x, regions, scale, rows, columns)
    for number, region in enumerate(regions):
        corners = region[1:] * scale
        left, top, right, bottom = corners.sign() * (corners.abs().double() + 0.5).floor().to(x.dtype)
        for row, down in enumerate(spans(top, bottom, rows)):
            for column, across in enumerate(spans(left, right, columns)):
                window = x[int(region[0]), :, down, across]
                result[number, :, row, column] = window.amax((1, 2)) if window.numel() else 0
    return result, torch.zeros_like(result, dtype=torch.int32)


def deform_conv2d(x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: Any) -> Tensor:
    stride, padding, dilation, (groups, offset_groups, uses_mask) = (
        settings[:2],
        settings[2:4],
        settings[4:6],
        settings[6:],
    )
    (batch, channels, height, width), kernel = x.shape, weight.shape[2:]
    sizes = [
        (x.size(2 + at) + 2 * padding[at] - dilation[at] * (kernel[at] - 1) - 1) // stride[at] + 1 for at in (0, 1)
    ]
    if list(offset.shape) != [batch, offset_groups * kernel.numel() * 2, *sizes]:
        raise ValueError(f"The offsets of deform_conv2d have the shape {list(offset.shape)}, which does not fit.")
    offset = offset.reshape(batch, offset_groups, *kernel, 2, *sizes)
    taps_down, taps_across, down, across = torch.meshgrid(*map(torch.arange, (*kernel, *sizes)), indexing="ij")
    y = down * stride[0] - padding[0] + taps_down * dilation[0] + offset[:, :, :, :, 0]
    x_at = across * stride[1] - padding[1] + taps_across * dilation[1] + offset[:, :, :, :, 1]
    pixels = x.reshape(batch, offset_groups, channels // offset_groups, height * width)
    sampled = x.new_zeros(())
    for row in (y.floor(), y.floor() + 1):
        for column in (x_at.floor(), x_at.floor() + 1):
            is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            share = torch.where(is_inside, (1 - (y - row).abs()) * (1 - (x_at - column).abs()), 0)
            places = torch.where(is_inside, row.long() * width + column.long(), 0).flatten(2)[:, :, None]
            sampled = sampled + pixels.take_along_dim(places, 3) * share.flatten(2)[:, :, None]
    if uses_mask:
        sampled = sampled * mask.reshape(batch, offset_groups, 1, -1)
    patches = sampled.reshape(batch, groups, -1, math.prod(sizes))
    result = weight.reshape(groups, len(weight) // groups, -1) @ patches
    return result.reshape(batch, len(weight), *sizes) + bias[:, None, None]


def _like_pooled(x: Tensor, regions: Tensor, _scale: float, rows: int, columns: int, *_: Any) -> Tensor:
    return x.new_empty(regions.size(0), x.size(1), rows, columns)
