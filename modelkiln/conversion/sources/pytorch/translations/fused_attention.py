"""The fused kernels that nn.MultiheadAttention and nn.TransformerEncoderLayer call in eval mode without gradients."""

import math
from dataclasses import replace
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.translations.builder import Builder, Tensor, translates

_PADDING_MASK = 1  # It is [batch, keys]. The other kinds broadcast as they are.
_OPSET_WITH_LAYER_NORM = 17


@translates("_native_multi_head_attention")
def multi_head_attention(op: Builder, query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    width, heads, *weights, mask, _, averages, mask_type = settings
    inputs = [replace(each, known_dtype=weights[0].dtype) for each in (query, key, value)]
    result, attention = _attention(op, inputs, width, heads, weights, mask, mask_type)
    attention = attention.reduced("ReduceMean", [1]) if averages else attention
    return op.with_rank(result, 3), op.with_rank(attention, 3 if averages else 4)


@translates("_transformer_encoder_layer_fwd")
def encoder_layer(op: Builder, x: Tensor, width: int, heads: int, *settings: Any) -> Tensor:
    projections, (uses_gelu, is_norm_first, epsilon), (mask, mask_type) = settings[:4], settings[4:7], settings[15:]
    first_norm, second_norm, widening, narrowing = (settings[at : at + 2] for at in range(7, 15, 2))

    def attend(steps: Tensor) -> Tensor:
        return _attention(op, [steps] * 3, width, heads, projections, mask, mask_type)[0]

    def feed_forward(steps: Tensor) -> Tensor:
        wide = _linear(op, steps, *widening)
        active = wide * (op("Erf", wide / math.sqrt(2)) + 1) * 0.5 if uses_gelu else op("Relu", wide)
        return _linear(op, active, *narrowing)

    x = replace(x, known_dtype=projections[0].dtype)
    for block, norm in ((attend, first_norm), (feed_forward, second_norm)):
        if is_norm_first:
            x = x + block(_layer_norm(op, x, epsilon, *norm))
        else:
            x = _layer_norm(op, x + block(x), epsilon, *norm)
    return op.with_rank(x, 3)


def _attention(
    op: Builder, inputs: list[Tensor], width: int, heads: int, weights: Any, mask: Tensor | None, mask_type: int | None
) -> tuple[Tensor, Tensor]:
    """The result and each head's weights. The kernels hide whatever has a mask that is not 0, even a small bias."""

    def by_head(number: int, order: list[int]) -> Tensor:
        own = (each.sliced(0, number * width, (number + 1) * width) for each in weights[:2])
        split = op("Reshape", _linear(op, inputs[number], *own), [0, 0, heads, -1])
        return op("Transpose", split, perm=order)

    scores = op("MatMul", by_head(0, [0, 2, 1, 3]) * (width // heads) ** -0.5, by_head(1, [0, 2, 3, 1]))
    if mask:
        hidden = mask.to(torch.bool).unsqueezed(*(1, 2) * (mask_type == _PADDING_MASK))
        scores = scores + op("Where", hidden, op.constant(-math.inf, scores.dtype), 0)
    attention = op("Softmax", scores, axis=3)
    mixed = op("Transpose", op("MatMul", attention, by_head(2, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return _linear(op, op("Reshape", mixed, [0, 0, -1]), *weights[2:]), attention


def _linear(op: Builder, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return op("MatMul", x, op("Transpose", weight, perm=[1, 0])) + bias


def _layer_norm(op: Builder, x: Tensor, epsilon: float, weight: Tensor, bias: Tensor) -> Tensor:
    if op.opset >= _OPSET_WITH_LAYER_NORM:
        return op("LayerNormalization", x, weight, bias, epsilon=float(epsilon))
    centred = x - x.reduced("ReduceMean", [2], keep=True)
    return centred / op("Sqrt", (centred * centred).reduced("ReduceMean", [2], keep=True) + epsilon) * weight + bias
