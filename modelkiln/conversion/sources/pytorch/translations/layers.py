"""Attention, embedding bags, normalisation and recurrent cells."""

import math
from dataclasses import replace
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.translations.builder import Builder, Tensor, translates

_SUM, _MEAN, _MAX = range(3)


@translates("scaled_dot_product_attention")
def attention(op: Builder, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *settings: Any) -> Any:
    """A query that may attend to nothing gets zeros. The exporters give it NaN or the mean of the values."""
    dropout, is_causal, scale, is_grouped = settings
    is_plain = not mask and not is_grouped and (query.known_sizes is None or query.rank == 4)
    if dropout or is_plain or (mask and is_causal):
        return op.stock()
    flip = [*range(key.rank - 2), key.rank - 1, key.rank - 2]
    if is_grouped:
        heads = op.count_to(query.size(-3)) / (query.size(-3) / key.size(-3))
        key, value = (op("Gather", each, heads, axis=-3) for each in (key, value))
    if scale is None:
        width = query.known_sizes and query.sizes[-1]
        scale = width**-0.5 if width else op("Reciprocal", op("Sqrt", query.size(-1).to(torch.float32)))
    scores = op("MatMul", query * op.typed(scale, query.dtype), op("Transpose", key, perm=flip))
    if is_causal:
        mask = ~(op.count_to(query.size(-2)).unsqueezed(1) < op.count_to(key.size(-2)))
    if not mask:
        return op("MatMul", op("Softmax", scores, axis=-1), value)
    is_flags = mask.dtype == torch.bool
    bias = op("Where", mask, op.constant(0, query.dtype), -math.inf) if is_flags else mask.to(query.dtype)
    # The mask alone tells such a row, so what lies between the products stays as TensorRT fuses it.
    is_open = (bias > -math.inf).to(query.dtype).reduced("ReduceMax", [-1], keep=True) > 0
    weights = op("Softmax", scores + op("Where", is_open, bias, 0), axis=-1)
    return op("MatMul", weights, value) * is_open.to(query.dtype)


@translates("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(op: Builder, table: Tensor, ids: Tensor, offsets: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    """One scatter into the bags. The exporters loop, and fail on empty bags, padding or free sizes."""
    _, mode, _, weights, includes_last, padding = (*settings, None)[:6]
    if op.opset < (needed := 18 if mode == _MAX else 16):
        op.refuse(f"it needs opset {needed}")
    ids, offsets = ids.to(torch.int64), offsets.to(torch.int64)
    count, bags = ids.size(0), offsets.size(0) - (1 if includes_last else 0)
    # Each id's bag is the number of offsets up to it, less one. Those that belong to none go to a spare bag.
    starts = _scattered(op, op.vector(count + 1), offsets, op("Expand", 1, op("Shape", offsets)), "add")
    bag_of = op("CumSum", starts, 0).sliced(0, 0, -1) - 1
    if padding is not None and padding >= 0:
        bag_of = op("Where", ids.equals(padding), bags, bag_of)
    rows = op("Gather", table, ids)
    rows = rows * weights.unsqueezed(1) if weights else rows
    ones = op("Expand", op.constant(1, table.dtype), op("Shape", ids))
    sizes = _scattered(op, op.vector(bags + 1), bag_of, ones, "add").unsqueezed(1)
    places, shape = op("Expand", bag_of.unsqueezed(1), op("Shape", rows)), op.vector(bags + 1, table.size(1))
    if mode == _MAX:
        pooled = op("Where", sizes > 0, _scattered(op, shape, places, rows, "max"), 0)
    else:
        pooled = _scattered(op, shape, places, rows, "add")
        pooled = pooled / op("Max", sizes, 1) if mode == _MEAN else pooled
    return op.with_rank(pooled.sliced(0, 0, -1), 2), bag_of, bag_of, bag_of  # The rest serve only the gradient.


def _scattered(op: Builder, shape: Tensor, places: Tensor, values: Tensor, reduction: str) -> Tensor:
    start = op("Expand", op.constant(0 if reduction == "add" else -math.inf, values.dtype), shape)
    return op("ScatterElements", start, places, values, axis=0, reduction=reduction)


@translates("instance_norm")
def instance_norm(op: Builder, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Any:
    """With running statistics it is a batch norm, which the TorchScript exporter writes in training mode."""
    uses_input, _, epsilon, _ = settings
    if uses_input:
        return op.stock()
    weight, bias = weight or mean * 0 + 1, bias or mean * 0
    mode = {"training_mode": 0} if op.opset >= 14 else {}
    return op("BatchNormalization", x, weight, bias, mean, variance, epsilon=float(epsilon), **mode)


@translates("batch_norm", only_torchscript=True)
def batch_norm(op: Builder, x: Tensor, weight: Any, bias: Any, _mean: Any, _variance: Any, *settings: Any) -> Any:
    """With the batch's own statistics it is plain arithmetic, since TensorRT has no training mode."""
    is_training, _, epsilon, _ = settings
    return _normalised_by_the_batch(op, x, weight, bias, epsilon) if is_training is True else op.stock()


@translates("_native_batch_norm_legit_functional", only_export=True)
def lowered_batch_norm(op: Builder, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Any:
    """The exporter takes the running statistics even in training mode. Nothing keeps their new values."""
    is_training, _, epsilon = settings
    if not is_training:
        return op.stock()
    return _normalised_by_the_batch(op, x, weight, bias, epsilon), mean, variance, mean, variance


def _normalised_by_the_batch(op: Builder, x: Tensor, weight: Any, bias: Any, epsilon: float) -> Tensor:
    axes, trailing = [0, *range(2, x.rank)], range(1, x.rank - 1)
    centred = x - x.reduced("ReduceMean", axes, keep=True)
    result = centred / op("Sqrt", (centred * centred).reduced("ReduceMean", axes, keep=True) + epsilon)
    result = result * weight.unsqueezed(*trailing) if weight else result
    return result + bias.unsqueezed(*trailing) if bias else result


@translates("rms_norm", only_torchscript=True)
def rms_norm(op: Builder, x: Tensor, shape: list[Any], weight: Any, epsilon: Any) -> Tensor:
    wide = x if x.dtype == torch.float64 else x.to(torch.float32)
    squares = (wide * wide).reduced("ReduceMean", range(-len(shape), 0), keep=True)
    result = (wide / op("Sqrt", squares + (torch.finfo(wide.dtype).eps if epsilon is None else epsilon))).to(x.dtype)
    return result * weight if weight else result


@translates("rrelu")
def rrelu(op: Builder, x: Tensor, lower: float, upper: float, is_training: bool, _generator: Any) -> Tensor:
    if is_training:
        op.refuse("its slopes are random in training mode")
    return op("LeakyRelu", x, alpha=(lower + upper) / 2)


@translates("rrelu_with_noise_functional")
def rrelu_with_noise(op: Builder, x: Tensor, noise: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    return rrelu(op, x, *settings), noise


@translates("gru_cell", only_torchscript=True)
def gru_cell(op: Builder, x: Tensor, state: Tensor, *weights: Any) -> Tensor:
    size = weights[1].sizes[1]
    from_input, from_state = (
        [each.sliced(1, gate * size, (gate + 1) * size) for gate in range(3)]
        for each in _products(op, x, state, weights)
    )
    reset, update = (op("Sigmoid", from_input[gate] + from_state[gate]) for gate in (0, 1))
    new = op("Tanh", from_input[2] + reset * from_state[2])
    return new + update * (replace(state, known_dtype=new.dtype) - new)


@translates("rnn_tanh_cell", only_torchscript=True)
def rnn_tanh_cell(op: Builder, x: Tensor, state: Tensor, *weights: Any) -> Tensor:
    return op("Tanh", op("Add", *_products(op, x, state, weights)))


@translates("rnn_relu_cell", only_torchscript=True)
def rnn_relu_cell(op: Builder, x: Tensor, state: Tensor, *weights: Any) -> Tensor:
    return op("Relu", op("Add", *_products(op, x, state, weights)))


def _products(op: Builder, x: Tensor, state: Tensor, weights: Any) -> list[Tensor]:
    """What a cell's input and its state each give to its gates."""
    layers = zip((x, state), weights[:2], weights[2:], strict=True)
    return [
        op("Gemm", replace(given, known_dtype=weight.dtype), weight, bias, transB=1) for given, weight, bias in layers
    ]
