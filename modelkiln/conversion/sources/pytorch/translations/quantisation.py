"""Quantising, dequantising and fake quantisation, as QuantizeLinear and DequantizeLinear."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.translations.builder import Builder, Tensor, translates

_OPSET_WITH_CHANNELS = 13
_EIGHT_BIT = (torch.uint8, torch.int8)


# The torch.export exporter runs a graph on tensors without contents, and PyTorch has no such kernels for these.
for _name in (
    "_fake_quantize_learnable_per_channel_affine",
    "_fake_quantize_learnable_per_tensor_affine",
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
    "fake_quantize_per_channel_affine_cachemask",
    "fake_quantize_per_tensor_affine_cachemask",
):
    with contextlib.suppress(RuntimeError):  # A later release may have one.
        torch.library.register_fake(
            f"aten::{_name}", (lambda x, *_: (x.clone(), x > 0)) if "mask" in _name else lambda x, *_: x.clone()
        )


@dataclass(frozen=True)
class _Steps:
    """The integers that stand for a tensor's values. Without an `axis`, one scale serves the whole tensor."""

    op: Builder
    scale: Any
    zero: Any
    axis: int | None
    dtype: torch.dtype

    def quantised(self, x: Tensor, least: int, most: int) -> Tensor:
        op, limits = self.op, torch.iinfo(self.dtype)
        x = replace(x, known_dtype=x.known_dtype or torch.float32).to(torch.float32)
        if self.dtype not in _EIGHT_BIT:
            scale, zero = self._along_the_axis(x)
            return op("Min", op("Max", op("Round", x / scale) + zero, least), most).to(self.dtype)
        if (least, most) != (limits.min, limits.max):
            scale, zero = self._along_the_axis(x)
            x = op("Min", op("Max", x, (-zero + least) * scale), (-zero + most) * scale)
        return self._node("QuantizeLinear", x, self.dtype)

    def dequantised(self, steps: Tensor) -> Tensor:
        if self.dtype in _EIGHT_BIT:
            return self._node("DequantizeLinear", replace(steps, known_dtype=self.dtype), torch.float32)
        scale, zero = self._along_the_axis(steps)
        return (steps.to(torch.float32) - zero) * scale

    def _node(self, operator: str, x: Tensor, dtype: torch.dtype) -> Tensor:
        op, shape = self.op, [] if self.axis is None else [-1]
        if shape and op.opset < _OPSET_WITH_CHANNELS:
            op.refuse(f"a scale for each channel needs opset {_OPSET_WITH_CHANNELS}")
        scale, zero = self._shaped(shape, self.dtype)
        return Tensor(
            op, op(operator, x, scale, zero, **{"axis": self.axis} if shape else {}).raw, dtype, x.known_sizes
        )

    def _along_the_axis(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._shaped([] if self.axis is None else [-1, *[1] * (x.rank - self.axis % x.rank - 1)], torch.float32)

    def _shaped(self, shape: list[int], zero_type: torch.dtype) -> tuple[Tensor, Tensor]:
        op = self.op
        scale, zero = op.typed(self.scale, torch.float32), op.typed(self.zero, zero_type)
        return op("Reshape", scale, shape), op("Reshape", zero, shape)


@translates("fake_quantize_per_channel_affine", "quantized_decomposed::fake_quant_per_channel")
def fake_quantise(op: Builder, x: Tensor, scale: Any, zero: Any, axis: int | None, least: int, most: int) -> Tensor:
    """The exporters take only three ranges, or compute it without Q/DQ nodes."""
    fitting = (dtype for dtype in _EIGHT_BIT if torch.iinfo(dtype).min <= least and most <= torch.iinfo(dtype).max)
    steps = _Steps(op, scale, zero, axis, next(fitting, torch.int32))
    return steps.dequantised(steps.quantised(x, least, most)).to(x.known_dtype or torch.float32)


@translates("fake_quantize_per_tensor_affine")
def fake_quantise_whole(op: Builder, x: Tensor, scale: Any, zero: Any, least: int, most: int) -> Tensor:
    return fake_quantise(op, x, scale, zero, None, least, most)


@translates("_fake_quantize_learnable_per_channel_affine")
def learnable(op: Builder, x: Tensor, scale: Any, zero: Any, axis: int | None, least: int, most: int, _: Any) -> Tensor:
    whole = op("Min", op("Max", op("Round", op.typed(zero, torch.float32)), least), most)
    return fake_quantise(op, x, scale, whole, axis, least, most)


@translates("_fake_quantize_learnable_per_tensor_affine")
def learnable_whole(op: Builder, x: Tensor, scale: Any, zero: Any, *settings: Any) -> Tensor:
    return learnable(op, x, scale, zero, None, *settings)


@translates("fake_quantize_per_tensor_affine_cachemask", only_export=True)
def fake_quantise_whole_with_mask(op: Builder, x: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    """Decomposing leads to these forms, whose masks serve only the gradient."""
    return fake_quantise_whole(op, x, *settings), x.equals(x)


@translates("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", only_export=True)
def fake_quantise_if(op: Builder, x: Tensor, scale: Any, zero: Any, _is_on: Any, *limits: int) -> tuple[Tensor, Tensor]:
    """Only fake_quantize_per_tensor_affine() calls it, and always switched on."""
    return fake_quantise_whole_with_mask(op, x, scale, zero, *limits)


@translates("fake_quantize_per_channel_affine_cachemask", only_export=True)
def fake_quantise_with_mask(op: Builder, x: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    return fake_quantise(op, x, *settings), x.equals(x)


@translates("modelkiln::dequantise", only_torchscript=True)
def dequantise_weights(op: Builder, steps: Tensor, scale: Tensor, zero: Tensor, axis: int) -> Tensor:
    return _Steps(op, scale, zero, None if list(scale.sizes) == [1] else axis, steps.dtype).dequantised(steps)


@translates("modelkiln::unfolded", only_torchscript=True)
def unfolded(_: Builder, weights: Tensor) -> Tensor:
    return weights


@translates("quantized_decomposed::quantize_per_channel")
def quantise(op: Builder, x: Tensor, scale: Any, zero: Any, axis: int | None, *settings: Any) -> Tensor:
    least, most, dtype = settings
    if not isinstance(least, int) or not isinstance(most, int):
        op.refuse("its range is computed as it runs")
    return _Steps(op, scale, zero, axis, op.dtype_for(dtype)).quantised(x, least, most)


@translates("quantized_decomposed::quantize_per_tensor")
def quantise_whole(op: Builder, x: Tensor, scale: Any, zero: Any, *settings: Any) -> Tensor:
    return quantise(op, x, scale, zero, None, *settings)


@translates("quantized_decomposed::dequantize_per_channel")
def dequantise(op: Builder, steps: Tensor, scale: Any, zero: Any, axis: int | None, *settings: Any) -> Tensor:
    zero = op.typed(scale, torch.float32) * 0 if zero is None else zero
    *_, dtype, wanted = settings
    result = _Steps(op, scale, zero, axis, op.dtype_for(dtype)).dequantised(steps)
    return result if wanted in (None, -1) else result.to(op.dtype_for(wanted))


@translates("quantized_decomposed::dequantize_per_tensor")
def dequantise_whole(op: Builder, steps: Tensor, scale: Any, zero: Any, *settings: Any) -> Tensor:
    return dequantise(op, steps, scale, zero, None, *settings)


@translates("quantized_decomposed::choose_qparams")
def choose_steps(op: Builder, x: Tensor, least: int, most: int, epsilon: float, _: Any) -> tuple[Tensor, Tensor]:
    """The scale and zero point of dynamic quantisation, whose range covers the tensor and 0."""
    flat = op("Reshape", x, [-1])
    low, high = op("Min", flat.reduced("ReduceMin", [0], True), 0), op("Max", flat.reduced("ReduceMax", [0], True), 0)
    scale = op("Max", (high - low) / (most - least), epsilon)
    zero = op("Min", op("Max", -op("Round", low / scale) + least, least), most)
    return scale.to(torch.float64), zero.to(torch.int64)


@translates("quantized_decomposed::convert_element_type")
def convert_type(op: Builder, x: Tensor, dtype: Any) -> Tensor:
    return x.to(op.dtype_for(dtype))
