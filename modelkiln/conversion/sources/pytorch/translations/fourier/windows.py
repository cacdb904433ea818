"""Windows and frequencies that a model makes as it runs. The exporters lack most, and ignore `periodic`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from modelkiln.conversion.sources.pytorch.translations.builder import DTYPES, Builder, Tensor, translates

_OPTIONS = 4  # Each ends with dtype, layout, device and pin_memory.
_SCRIPT_TYPES = {5: torch.float16, 7: torch.float64}
_COSINE_WEIGHTS = {"hann_window": (0.5, 0.5), "hamming_window": (0.54, 0.46), "blackman_window": (0.42, 0.5, 0.08)}
_KAISER_BETA = 12
_SPARE_TERMS = 20  # The terms of the Bessel function's series peak at half of its argument.


def _made(name: str, op: Builder, length: int | Tensor, *rest: Any) -> Tensor:
    settings, code = rest[:-_OPTIONS], rest[-_OPTIONS]
    dtype = DTYPES[code] if isinstance(code, ir.DataType) else _SCRIPT_TYPES.get(code, torch.float32)
    if not any(isinstance(each, Tensor) for each in (length, *settings)):
        return op.constant(getattr(torch.ops.aten, name)(length, *settings, dtype=dtype).tolist(), dtype)
    count = op.typed(length, torch.int64)
    if name.startswith("fft_"):
        duration = count.to(dtype) * op.typed(settings[0], dtype)
        return _frequencies(op, count, name == "fft_rfftfreq").to(dtype) / duration
    is_periodic, weights = not settings or settings[0], settings[1:]
    places = op.count_to(count).to(dtype) / (count - int(not is_periodic)).to(dtype)
    return op("Where", count.equals(1), 1, _window(name, op, places, weights))


def _window(name: str, op: Builder, places: Tensor, weights: Sequence[float]) -> Tensor:
    """A window's values at places between 0 and 1."""
    if name == "bartlett_window":
        return -abs(places * 2 - 1) + 1
    if name == "kaiser_window":
        beta = weights[0] if weights else _KAISER_BETA
        series = [((beta / 2) ** k / math.factorial(k)) ** 2 for k in range(int(beta) + _SPARE_TERMS)]
        powers = op("Pow", (places * (places - 1) * -4).unsqueezed(1), op.constant(range(len(series)), places.dtype))
        return op("MatMul", powers, op.constant([term / sum(series) for term in series], places.dtype))
    first, *others = (*weights, *_COSINE_WEIGHTS[name][len(weights) :])
    terms = (op("Cos", places * (2 * math.pi * k)) * ((-1) ** k * weight) for k, weight in enumerate(others, 1))
    return sum(terms, op.constant(first, places.dtype))


def _frequencies(op: Builder, count: Tensor, is_onesided: bool) -> Tensor:
    """The numbers of cycles in each bin of a spectrum."""
    if is_onesided:
        return op.count_to(count / 2 + 1)
    bins = op.count_to(count)
    return op("Where", bins * 2 < count, bins, bins - count)


for _name in (*_COSINE_WEIGHTS, "bartlett_window", "kaiser_window", "fft_fftfreq", "fft_rfftfreq"):
    translates(_name)(functools.partial(_made, _name))
