"""Adaptive pooling, whose windows may overlap, differ in length, or follow sizes known only at run time.

Each axis is pooled on its own: its windows are gathered along a new axis, which is then reduced.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.translations.builder import Builder, Tensor, translates
from modelkiln.conversion.sources.pytorch.translations.windows import size_entries


def adaptive_average_pool(rank: int, op: Builder, x: Tensor, sizes: Any) -> Tensor:
    sizes = size_entries(op, sizes, rank)
    if pooled := _plain_pool("Average", "ReduceMean", x, sizes):
        return pooled
    result = x
    for axis, size in enumerate(sizes, -rank):
        places, is_inside = _windows(x, axis, size)
        later = range(2, 1 - axis)
        kept = op("Where", is_inside.unsqueezed(*later), op("Gather", result, places, axis=axis), 0)
        lengths = is_inside.to(x.dtype).unsqueezed(*later).reduced("ReduceSum", [1])
        result = kept.reduced("ReduceSum", [axis]) / lengths
    return _with_rank_of(x, result)


def adaptive_max_pool(rank: int, op: Builder, x: Tensor, sizes: Any) -> tuple[Tensor, Tensor]:
    sizes = size_entries(op, sizes, rank)
    if not (result := _plain_pool("Max", "ReduceMax", x, sizes)):
        result = x
        for axis, size in enumerate(sizes, -rank):
            result = op("Gather", result, _windows(x, axis, size)[0], axis=axis).reduced("ReduceMax", [axis])
    return _with_rank_of(x, result), _with_rank_of(x, _places_of_maxima(x, sizes))


def _plain_pool(kind: str, reduction: str, x: Tensor, sizes: list[Any]) -> Tensor | None:
    """One operator, where the windows are the whole or tile it evenly."""
    op, rank = x.op, len(sizes)
    is_a_batch = x.known_dtype != torch.float64 and x.known_sizes is not None and x.rank == rank + 2
    if all(size == 1 for size in sizes):
        return op(f"Global{kind}Pool", x) if is_a_batch else x.reduced(reduction, range(-rank, 0), True)
    pairs = list(zip(x.sizes[-rank:], sizes, strict=True)) if is_a_batch else []
    if not pairs or not all(own and isinstance(size, int) and own % size == 0 for own, size in pairs):
        return None
    kernel = [(own or 0) // size for own, size in pairs]
    made = op.node(f"{kind}Pool", [x.raw], {"kernel_shape": kernel, "strides": kernel})
    return Tensor(op, made[0] if isinstance(made, Sequence) else made, x.dtype)  # One exporter adds MaxPool's indices.


def _windows(x: Tensor, axis: int, size: Any) -> tuple[Tensor, Tensor]:
    """A row of places for each window, filled up with its first; and which of them are not filling."""
    op, own, size = x.op, _size_of(x, axis), x.op.typed(size, torch.int64)
    targets = op.count_to(size).unsqueezed(1)
    starts, ends = targets * own / size, ((targets + 1) * own + size - 1) / size
    places = starts + op.count_to((own + size * 2 - 2) / size)
    return op("Where", places < ends, places, starts), places < ends


def _places_of_maxima(x: Tensor, sizes: list[Any]) -> Tensor:
    """Flat indices. Taking the last axis first gives the first of equal values, as PyTorch does."""
    op, axes = x.op, range(-len(sizes), 0)
    own = [_size_of(x, axis) for axis in axes]
    numbers = op("Reshape", op.count_to(functools.reduce(Tensor.__mul__, own)), op.vector(*own))
    values, indices = x, op("Expand", numbers, op("Shape", x))
    for axis in reversed(axes):
        places = _windows(x, axis, sizes[axis])[0]
        windows = op("Gather", values, places, axis=axis)
        best = op("ArgMax", windows, axis=axis, keepdims=1)
        chosen = op("GatherElements", op("Gather", indices, places, axis=axis), best, axis=axis)
        values, indices = windows.reduced("ReduceMax", [axis]), op("Gather", chosen, 0, axis=axis)
    return indices


def _size_of(x: Tensor, axis: int) -> Tensor:
    return x.op.typed((x.known_sizes and x.known_sizes[axis]) or x.size(axis), torch.int64)


def _with_rank_of(x: Tensor, result: Tensor) -> Tensor:
    return result if x.known_sizes is None else x.op.with_rank(result, x.rank)


for _rank in (1, 2, 3):
    _names = (f"adaptive_avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d")
    translates(*_names)(functools.partial(adaptive_average_pool, _rank))
    translates(f"adaptive_max_pool{_rank}d")(functools.partial(adaptive_max_pool, _rank))
