"""torchvision's operators for detection."""

from dataclasses import replace
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.translations.builder import Builder, Tensor, translates

_ALL_BOXES = 2**31 - 1  # TensorRT takes no more.
_OPSET_WITH_HALF_PIXELS = 16


@translates("torchvision::nms")
def nms(op: Builder, boxes: Tensor, scores: Tensor, threshold: Any) -> Tensor:
    """A box whose corners are in the wrong order overlaps nothing in torchvision. ONNX would swap them."""
    if not isinstance(threshold, Tensor) and threshold < 0:
        op.refuse("its threshold is negative")
    boxes, scores = boxes.to(torch.float32), scores.to(torch.float32)
    starts = boxes.sliced(1, 0, 2)
    boxes = op("Concat", starts, op("Max", starts, boxes.sliced(1, 2)), axis=1)
    limit = op("Reshape", op("Min", op.typed(threshold, torch.float32), 1), [1])
    chosen = op("NonMaxSuppression", boxes.unsqueezed(0), scores.unsqueezed(0, 1), [_ALL_BOXES], limit)
    return op.with_rank(op("Gather", Tensor(op, chosen.raw, torch.int64), 2, axis=1), 1)


@translates("torchvision::roi_align")
def roi_align(op: Builder, x: Tensor, regions: Tensor, scale: float, rows: int, columns: int, *settings: Any) -> Tensor:
    ratio, is_aligned = settings
    attributes = {"output_height": rows, "output_width": columns, "sampling_ratio": max(ratio, 0)}
    if op.opset >= _OPSET_WITH_HALF_PIXELS:
        attributes["coordinate_transformation_mode"] = "half_pixel" if is_aligned else "output_half_pixel"
    elif is_aligned:
        op.refuse(f"aligned regions need opset {_OPSET_WITH_HALF_PIXELS}")
    x, regions = _as_real(x), _as_real(regions)
    images = op("Gather", regions, op.constant(0, torch.int64), axis=1).to(torch.int64)
    return op.with_rank(op("RoiAlign", x, regions.sliced(1, 1), images, spatial_scale=float(scale), **attributes), 4)


@translates("torchvision::roi_pool")
def roi_pool(op: Builder, x: Tensor, regions: Tensor, scale: float, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """The second result serves only the gradient."""
    pooled = op("MaxRoiPool", _as_real(x), regions, pooled_shape=[rows, columns], spatial_scale=float(scale))
    return op.with_rank(pooled, 4), pooled.to(torch.int32)


@translates("torchvision::deform_conv2d")
def deform_conv2d(op: Builder, x: Tensor, weight: Tensor, offset: Any, mask: Any, bias: Any, *settings: Any) -> Tensor:
    """GridSample and a pointwise convolution. ONNX's DeformConv needs opset 19, and TensorRT-RTX lacks it."""
    if op.opset < _OPSET_WITH_HALF_PIXELS:
        op.refuse(f"it needs opset {_OPSET_WITH_HALF_PIXELS}")
    groups, offset_groups, uses_mask = settings[6:]
    x, offset, mask = (replace(each, known_dtype=weight.dtype) for each in (x, offset, mask))
    filters, depth, *kernel = (size or op.refuse("its weights have a free size") for size in weight.sizes)
    taps, rows, columns = kernel[0] * kernel[1], offset.size(2), offset.size(3)
    moves = op("Reshape", offset, op.vector(-1, taps, 2, rows, columns))

    def coordinates(axis: int) -> Tensor:
        """Where each tap reads along one axis, from -1 to 1: [images, taps, rows, columns, 1]."""
        stride, padding, dilation = settings[axis:6:2]
        starts = [divmod(tap, kernel[1])[axis] * dilation - padding + 0.5 for tap in range(taps)]
        places = (op.count_to((rows, columns)[axis]) * stride).to(x.dtype).unsqueezed(1 - axis)
        centres = op.constant(starts, x.dtype).unsqueezed(1, 2) + places
        moved: Tensor = op("Gather", moves, op.constant(axis, torch.int64), axis=2) + centres
        return (moved * 2 / x.size(2 + axis).to(x.dtype) - 1).unsqueezed(4)

    grid = op("Reshape", op("Concat", coordinates(1), coordinates(0), axis=4), op.vector(0, -1, columns, 2))
    images = op("Reshape", x, [-1, depth * groups // offset_groups, 0, 0])
    sampled = op("GridSample", images, grid)
    if uses_mask:
        sampled = sampled * op("Reshape", mask, op.vector(-1, 1, rows * taps, columns))
    patches = op("Reshape", sampled, op.vector(-1, depth * groups * taps, rows, columns))
    flat = op("Reshape", weight, [filters, depth * taps, 1, 1])
    return op.with_rank(op("Conv", patches, flat, bias, group=groups, kernel_shape=[1, 1]), 4)


def _as_real(tensor: Tensor) -> Tensor:
    return replace(tensor, known_dtype=tensor.known_dtype or torch.float32)
