"""Windows and frequencies that a model makes as it runs. The exporters lack most, and ignore `periodic`."""

import functools
import math
from typing import Any

import onnx_ir as ir
import torch

from modelkiln.conversion.sources.pytorch.translations.builder import Builder, Tensor, translates

_OPTIONS = 4  # Each ends with dtype, layout, device and pin_memory.
_EXPORT_TYPES = {ir.DataType.DOUBLE: torch.float64, ir.DataType.FLOAT16: torch.float16}
_SCRIPT_TYPES = {7: torch.float64, 5: torch.float16}
_COSINE_WEIGHTS = {"hann_window": (0.5, 0.5), "hamming_window": (0.54, 0.46), "blackman_window": (0.42, 0.5, 0.08)}


def _made(name: str, op: Builder, length: int | Tensor, *rest: Any) -> Tensor:
    settings, code = rest[:-_OPTIONS], rest[-_OPTIONS]
    dtype = (_EXPORT_TYPES if isinstance(code, ir.DataType) else _SCRIPT_TYPES).get(code, torch.float32)
    if not any(isinstance(each, Tensor) for each in (length, *settings)):
        return op.constant(getattr(torch.ops.aten, name)(length, *settings, dtype=dtype).tolist(), dtype)
    if name == "kaiser_window":
        op.refuse("its length is free, and ONNX has no Bessel function")
    count = op.typed(length, torch.int64)
    if name.startswith("fft_"):
        duration = count.to(dtype) * op.typed(settings[0], dtype)
        return _frequencies(op, count, name == "fft_rfftfreq").to(dtype) / duration
    is_periodic, weights = not settings or settings[0], settings[1:]
    places = op.count_to(count).to(dtype) / (count - int(not is_periodic)).to(dtype)
    if name == "bartlett_window":
        window = -abs(places * 2 - 1) + 1
    else:
        first, *others = (*weights, *_COSINE_WEIGHTS[name][len(weights) :])
        terms = (op("Cos", places * (2 * math.pi * k)) * ((-1) ** k * weight) for k, weight in enumerate(others, 1))
        window = sum(terms, op.constant(first, dtype))
    return op("Where", count.equals(1), 1, window)


def _frequencies(op: Builder, count: Tensor, is_onesided: bool) -> Tensor:
    """The numbers of cycles in each bin of a spectrum."""
    if is_onesided:
        return op.count_to(count / 2 + 1)
    bins = op.count_to(count)
    return op("Where", bins * 2 < count, bins, bins - count)


for _name in (*_COSINE_WEIGHTS, "bartlett_window", "kaiser_window", "fft_fftfreq", "fft_rfftfreq"):
    translates(_name)(functools.partial(_made, _name))
