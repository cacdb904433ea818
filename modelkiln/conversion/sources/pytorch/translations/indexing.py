"""Gathering, scattering and reshaping, with negative or repeated indices and shifts beyond a size."""

import itertools
from typing import Any

import torch

from modelkiln.conversion.sources.pytorch.translations.builder import Builder, Tensor, translates

_OPSET_WITH_ADDING_SCATTER = 16


@translates("roll")
def roll(op: Builder, x: Tensor, shifts: list[Any], axes: list[int]) -> Tensor:
    """The exporters slice at the shift, and so do nothing if it exceeds the size."""
    if not axes:
        return op("Reshape", roll(op, op("Reshape", x, [-1]), shifts, [0]), op("Shape", x))
    sizes = x.known_sizes
    for shift, axis in zip(shifts, axes, strict=True):
        size = sizes and sizes[axis]
        is_fixed = size and isinstance(shift, int)
        cut = -shift % size if is_fixed else op("Mod", -op.typed(shift, torch.int64), x.size(axis))
        x = op("Concat", x.sliced(axis, cut), x.sliced(axis, 0, cut), axis=axis)
    return x


@translates("cpu", only_torchscript=True)
def cpu(op: Builder, x: Any) -> Any:
    """The exporter lacks it, and a script keeps it."""
    return op.typed(x, torch.tensor(x).dtype) if isinstance(x, int | float) else x


@translates("narrow", only_torchscript=True)
def narrow(op: Builder, x: Tensor, axis: Any, start: Any, length: Any) -> Any:
    """A range that ends at the end has 0 for its sum of a negative start and the length."""
    return op.stock() if not isinstance(start, int) or start >= 0 else x.sliced(axis, start).sliced(axis, 0, length)


@translates("unflatten", only_torchscript=True)
def unflatten(op: Builder, x: Tensor, _axis: Any, sizes: Any) -> Any:
    """The exporter loses the rank, and then refuses the transposes of nn.MultiheadAttention."""
    return op.with_rank(op.stock(), x.rank + len(sizes) - 1) if isinstance(sizes, list) else op.stock()


@translates("squeeze.dim", "squeeze.dims", only_export=True)
def squeeze(op: Builder, x: Tensor, axes: Any) -> Tensor:
    """An axis of another size than 1 stays, where ONNX refuses it."""
    ones = [axis for axis in (axes if isinstance(axes, list) else [axes]) if x.rank and x.sizes[axis] == 1]
    return op("Squeeze", x, ones) if ones else x


@translates("copy.default", only_export=True)
def copy(op: Builder, x: Tensor, source: Any, *_: Any) -> Tensor:
    """The exporter does not broadcast the source."""
    new = op.typed(source, x.dtype)
    return new if list(new.sizes) == list(x.sizes) and None not in x.sizes else op("Expand", new, op("Shape", x))


@translates("split.Tensor", "split_with_sizes", only_export=True)
def split(op: Builder, x: Tensor, sizes: Any, axis: int) -> Any:
    """The exporter makes a sequence, which TensorRT lacks and which keeps the batch size that it was saved with."""
    if isinstance(sizes, int) and (whole := x.sizes[axis]):
        sizes = [min(sizes, whole - start) for start in range(0, whole, sizes)]
    if not isinstance(sizes, list) or any(isinstance(size, Tensor) for size in sizes):
        return op.stock()
    return tuple(x.sliced(axis, *bounds) for bounds in itertools.pairwise(itertools.accumulate([0, *sizes])))


@translates("scatter_reduce.two")
def scatter_reduce(op: Builder, x: Tensor, axis: int, places: Tensor, source: Tensor, how: str, keeps: bool) -> Any:
    """One exporter refuses a mean, and the other takes the last value for it."""
    if how != "mean" or not x.dtype.is_floating_point:
        return op.stock()
    _require_adding_scatter(op)
    shape = op("Shape", places)
    zeros = op("Expand", op.constant(0, x.dtype), op("Shape", x))
    terms = (op("Slice", source, shape * 0, shape), op("Expand", op.constant(1, x.dtype), shape))
    total, count = (op("ScatterElements", zeros, places, each, axis=axis, reduction="add") for each in terms)
    return (total + x) / (count + 1) if keeps else op("Where", count > 0, total / count, x)


@translates("index", only_torchscript=True)
def index(op: Builder, x: Tensor, indices: Any, *_: Any) -> Any:
    """The exporter joins several indices into one by arithmetic, which negative ones spoil."""
    if not isinstance(indices, list) or sum(each is not None for each in indices) < 2 or any(map(_is_a_mask, indices)):
        return op.stock()
    return op.stock({1: [None if at is None else _from_the_start(op, x, axis, at) for axis, at in enumerate(indices)]})


@translates("index_add", only_torchscript=True)
def index_add(op: Builder, x: Tensor, axis: int, indices: Any, source: Any, alpha: Any = 1) -> Tensor:
    """The exporter keeps one of the terms for a repeated index."""
    _require_adding_scatter(op)
    shape = [-1 if each == axis % x.rank else 1 for each in range(x.rank)]
    terms = op.typed(source, x.dtype) * alpha
    places = op("Expand", op("Reshape", op.typed(indices, torch.int64), shape), op("Shape", terms))
    return op("ScatterElements", x, places, terms, axis=axis, reduction="add")


@translates("index_put", only_torchscript=True)
def index_put(op: Builder, x: Tensor, indices: Any, values: Any, accumulate: bool = False) -> Any:
    """Likewise, when it accumulates."""
    if not accumulate or not isinstance(indices, list) or all(map(_is_a_mask, indices)):
        return op.stock()
    if any(each is None or _is_a_mask(each) for each in indices):
        op.refuse("it accumulates through a mixture of indices with slices or masks")
    _require_adding_scatter(op)
    parts = [op.typed(each, torch.int64) for each in indices]
    shape = op("Shape", sum(parts[1:], parts[0]))
    places = op("Concat", *(op("Expand", part, shape).unsqueezed(-1) for part in parts), axis=-1)
    full = op("Concat", shape, op("Shape", x).sliced(0, len(parts)), axis=0)
    return op("ScatterND", x, places, op("Expand", op.typed(values, x.dtype), full), reduction="add")


def _is_a_mask(indices: Any) -> bool:
    return isinstance(indices, Tensor) and indices.dtype in (torch.bool, torch.uint8)


def _from_the_start(op: Builder, x: Tensor, axis: int, indices: Any) -> Tensor:
    places = op.typed(indices, torch.int64)
    return op("Where", places < 0, places + x.size(axis), places)


def _require_adding_scatter(op: Builder) -> None:
    if op.opset < _OPSET_WITH_ADDING_SCATTER:
        op.refuse(f"adding at repeated indices needs opset {_OPSET_WITH_ADDING_SCATTER}")
