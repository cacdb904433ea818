"""Inputs whose values describe other inputs: shapes, row splits, segment ids, coordinates and permutations.

A model refuses random numbers for these. Which input is which is found by running the original on each reading.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, product

import numpy as np

from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.check.trials.values import offsets
from modelkiln.conversion.core.original import Upsampling
from modelkiln.conversion.core.tensors import Array, Tensors

Sizes = Mapping[str, Sequence[int]]
# Makes one input's values from its own shape and from the shapes of all inputs.
Structure = Callable[[np.random.Generator, Sequence[int], Sizes], Array | Sequence[int] | int]

_MAX_RANK = 8
_MAX_READINGS = 300
_MAX_STRUCTURED = 3  # Inputs at once.
_MAX_RELATED = 4  # Other inputs that one may describe.


def readings(
    specs: Sequence[TensorSpec], sizes: Sizes, upsamplings: Mapping[str, Upsampling]
) -> Iterator[dict[str, Structure]]:
    """Structures for some of the inputs, by name. The simplest and likeliest readings come first."""
    choices = {spec.name: list(_structures(spec, sizes, upsamplings.get(spec.name))) for spec in specs}
    # Small inputs are likelier to be arguments than data.
    names = sorted((name for name in choices if choices[name]), key=lambda name: math.prod(sizes[name]))
    numbers = product(*(range(len(choices[name]) + 1) for name in names[:_MAX_STRUCTURED]))
    ordered = sorted(numbers, key=lambda each: (sum(map(bool, each)) > 1, sum(each)))
    for chosen in islice(ordered, 1, _MAX_READINGS):
        yield {name: choices[name][number - 1] for name, number in zip(names, chosen, strict=False) if number}


def with_structures(feed: Tensors, structures: Mapping[str, Structure], seed: int) -> Tensors:
    random, sizes = np.random.default_rng(seed), {name: array.shape for name, array in feed.items()}
    made = {name: np.broadcast_to(make(random, sizes[name], sizes), sizes[name]) for name, make in structures.items()}
    return feed | {name: array.astype(feed[name].dtype) for name, array in made.items()}


def _structures(spec: TensorSpec, sizes: Sizes, upsampling: Upsampling | None) -> Iterator[Structure]:
    shape = sizes[spec.name]
    others = sorted((name for name in sizes if name != spec.name and sizes[name]), key=lambda at: -math.prod(sizes[at]))
    others = others[:_MAX_RELATED]
    if spec.dtype == "string":
        yield lambda random, own, _: random.integers(0, 100, own).astype(str)
    elif "int" not in spec.dtype or not math.prod(shape):
        return
    elif math.prod(shape) == 1:
        yield from map(_filled_with, (0, -1, 2))
        yield _room
        yield from (_size_of(name, axis) for name in others[:1] for axis in range(len(sizes[name])))
    elif len(shape) == 1:
        if upsampling:
            yield from (_upsampled(name, upsampling) for name in others if len(sizes[name]) == shape[0])
        yield from _lists(shape[0], others, sizes)
    elif len(shape) == 2 and shape[1] <= _MAX_RANK:
        yield _coordinates
        yield _filled_with(0)


def _lists(length: int, others: list[str], sizes: Sizes) -> Iterator[Structure]:
    if length <= _MAX_RANK:
        yield from (_shape_of(name) for name in others if len(sizes[name]) == length)
        yield from map(_factors_of, others[:1])
    yield _segment_ids
    yield from (_row_splits(name, less) for less in (0, 1) for name in others)
    yield lambda random, own, _: random.permutation(own[0])
    yield lambda random, own, _: random.integers(1, 3, own)
    if length <= _MAX_RANK:
        yield _room
        yield from (_rows_like(name) for name in others if len(sizes[name]) >= length - 1)
        yield from (_parts_of(name, axis) for name in others[:1] for axis in range(len(sizes[name])))
    yield _filled_with(0)


def _filled_with(value: int) -> Structure:
    return lambda *_: value


def _size_of(name: str, axis: int) -> Structure:
    return lambda _random, _own, sizes: sizes[name][axis]


def _shape_of(name: str) -> Structure:
    return lambda _random, _own, sizes: sizes[name]


def _upsampled(name: str, how: Upsampling) -> Structure:
    return lambda _random, _own, sizes: np.multiply(sizes[name], how.factors) + how.additions


def _factors_of(name: str) -> Structure:
    """A shape with as many elements as another input has, and with the same leading sizes."""

    def make(_random: np.random.Generator, own: Sequence[int], sizes: Sizes) -> list[int]:
        padded = [*sizes[name], *[1] * own[0]]
        return [*padded[: own[0] - 1], math.prod(padded[own[0] - 1 :])]

    return make


def _parts_of(name: str, axis: int) -> Structure:
    return lambda random, own, sizes: np.diff(offsets(random, [own[0] + 1], sizes[name][axis]))


def _segment_ids(random: np.random.Generator, own: Sequence[int], _sizes: Sizes) -> Array:
    return np.cumsum([0, *random.integers(0, 2, own[0] - 1)])


def _row_splits(name: str, less: int) -> Structure:
    """Splits of another input's rows; or, with one less, of the rows that it holds the splits or the ids of."""
    return lambda random, own, sizes: offsets(random, own, max(sizes[name][0] - less, 0))


def _room(_random: np.random.Generator, _own: Sequence[int], sizes: Sizes) -> int:
    """A size that is large enough for any coordinates."""
    return max([_MAX_RANK, *(_side(shape) for shape in sizes.values() if len(shape) == 2 and shape[1])])


def _rows_like(name: str) -> Structure:
    """The shape of a tensor into which another input's rows are scattered."""
    return lambda random, own, sizes: [_room(random, own, sizes), *sizes[name][len(sizes[name]) + 1 - own[0] :]]


def _coordinates(random: np.random.Generator, own: Sequence[int], _sizes: Sizes) -> Array:
    """Distinct places in row-major order, as a sparse tensor has them."""
    grid = [_side(own)] * own[1]
    return np.stack(np.unravel_index(np.sort(random.choice(math.prod(grid), own[0], replace=False)), grid), axis=1)


def _side(coordinates: Sequence[int]) -> int:
    return 1 + math.ceil(math.pow(coordinates[0], 1 / coordinates[1]))
