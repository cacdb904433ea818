"""Vary an accepted feed towards the values at which exports go wrong: zeros, ties, markers, masks and huge integers."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from modelkiln.conversion.check.trials import values
from modelkiln.conversion.check.trials.graph_constants import GraphConstants
from modelkiln.conversion.check.trials.input_usage import Usage
from modelkiln.conversion.core.tensors import Array, Tensors

Variation = tuple[str, Tensors]  # A description, and the inputs that change.

_MAX_CONSTANTS = 12
_MAX_SINGLED_OUT = 8
_LARGEST_AS_A_SIZE = 1024
_LARGEST_CONSTANT = 1e30  # Beyond it, a constant stands for "no limit", and below its inverse for "not quite 0".
_COVERED = (0.05, 12)  # The ordinary trials fall on both sides of a threshold of this size.
_INTEGER_BITS = (24, 30, 31, 40, 53)


class EdgeValues:
    """The variations of one feed. Where the feed is large, only those that suit a picture are made."""

    def __init__(
        self, feed: Tensors, usages: Mapping[str, Usage], constants: GraphConstants, *, is_large: bool
    ) -> None:
        self._usages, self._constants, self._is_large = usages, constants, is_large
        self._random = np.random.default_rng(0)
        self._feed = {
            name: array
            for name, array in feed.items()
            if array.dtype.kind in "biuf" and (usages[name].is_length or not usages[name].decides_loops)
        }
        self._masks = [name for name, array in self._feed.items() if values.is_mask(name, array.dtype)]
        self._offsets = [name for name in self._feed if usages[name].offsets_into]
        rest = [name for name in self._feed if name not in (*self._masks, *self._offsets)]
        self._settings = [name for name in rest if not feed[name].ndim]
        self._lengths = [name for name in rest if usages[name].is_length and feed[name].shape[1:] in ((), (1,))]
        self._data = [name for name in rest if name not in self._settings and not usages[name].decides_loops]
        self._reals = [name for name in self._data if feed[name].dtype.kind == "f" and not usages[name].table_rows]
        self._integers = [name for name in self._data if name not in self._reals]
        self._other_sizes = {name: array.size for name, array in feed.items()}

    def __iter__(self) -> Iterator[Variation]:
        kinds = (self._zeros, self._markers, self._masks_and_lengths, self._ties, self._scales, self._large_integers)
        return (variation for kind in (*kinds, self._each_alone) for variation in kind() if variation[1])

    def _changed(self, names: list[str], change: Callable[[Array], Array | float]) -> Tensors:
        arrays = {name: self._feed[name] for name in names}
        with np.errstate(all="ignore"):
            return {name: np.broadcast_to(change(old), old.shape).astype(old.dtype) for name, old in arrays.items()}

    def _some(self, array: Array, share: float) -> Array:
        """A mask of scattered places, with one at least."""
        chosen = np.asarray(self._random.random(array.shape) < share)
        chosen.flat[self._random.integers(chosen.size)] = True
        return chosen

    def _unbounded(self, names: list[str]) -> list[str]:
        return [name for name in names if not self._usages[name].decides_sizes]

    def _not_ids(self, names: list[str]) -> list[str]:
        return [name for name in names if not (self._usages[name].is_index or self._usages[name].is_unchecked_id)]

    def _may_be(self, name: str, value: float) -> bool:
        usage = self._usages[name]
        return _holds(self._feed[name], value) and (not usage.is_unchecked_id or 0 <= value < (usage.table_rows or 0))

    def _zeros(self) -> Iterator[Variation]:
        yield "inputs that are all zero", self._changed(self._data, lambda _: 0)
        yield (
            "inputs that are half exact zeros",
            self._changed(self._data, lambda x: np.where(self._some(x, 0.5), 0, x)),
        )

    def _markers(self) -> Iterator[Variation]:
        direct = [each for name in self._data for each in self._usages[name].compared]
        wanted = {str(float(each)): each for each in (*direct, *self._constants.compared) if each}
        usable = [
            each
            for each in wanted.values()
            if not (abs(each) < 1 / _LARGEST_CONSTANT or _LARGEST_CONSTANT < abs(each) < math.inf)
        ]
        for constant in usable[:_MAX_CONSTANTS]:
            is_covered = _COVERED[0] <= abs(constant) <= _COVERED[1]
            if constant in direct or not (self._is_large and is_covered):
                yield from self._at(constant, is_covered=is_covered)

    def _at(self, constant: float, *, is_covered: bool) -> Iterator[Variation]:
        names = self._data if abs(constant) <= _LARGEST_AS_A_SIZE else self._unbounded(self._data)
        names = [name for name in names if self._may_be(name, constant)]

        def marked(array: Array) -> Array:
            whole_steps = self._some(array[..., :1], 0.2) if array.ndim > 1 and array.size > array.shape[-1] else False
            return np.where(self._some(array, 0.15) | whole_steps, np.array(constant, array.dtype), array)

        yield f"inputs that hold {constant:.9g}", self._changed(names, marked)
        if math.isfinite(constant) and not is_covered:
            nearby = self._not_ids(names)
            around = self._changed(nearby, lambda x: constant * self._random.uniform(0.5, 2, x.shape))
            yield f"values around {constant:.9g}", around

    def _masks_and_lengths(self) -> Iterator[Variation]:
        yield "masks that are all 0", self._changed(self._masks, lambda _: 0)
        yield "masks that are all 1", self._changed(self._masks, lambda _: 1)
        # The first stays, since many graphs take the longest length for the size of the time axis.
        for length in (0, 1):
            shortened = {name: np.full_like(self._feed[name], length) for name in self._lengths}
            for name, array in shortened.items():
                array.flat[0] = self._feed[name].flat[0] if array.size > 1 else length
            yield f"lengths of {length}", shortened
        yield "lengths that are all short", self._changed(self._lengths, lambda x: (x + 1) // 2)
        yield "lengths that are all full", self._changed(self._lengths, lambda x: x.max())
        for name in self._offsets:
            count, end = self._feed[name].size, self._other_sizes[str(self._usages[name].offsets_into)]
            starts = (np.arange(count) * end // count).reshape(self._feed[name].shape)
            yield "evenly spaced offsets", {name: starts.astype(self._feed[name].dtype)}

    def _ties(self) -> Iterator[Variation]:
        def few_of(array: Array) -> Array:
            return np.asarray(self._random.choice(self._random.choice(array.ravel(), 2), array.shape))

        halves = self._changed(self._reals, lambda x: self._random.integers(-5, 6, x.shape) / 2)
        yield "whole numbers and halves, with many ties", halves | self._changed(self._integers, few_of)
        if not self._is_large:
            yield "inputs that are all equal", self._changed(self._data, lambda x: x.max())

    def _scales(self) -> Iterator[Variation]:
        def up_to(largest: float, least: float = -1) -> Tensors:
            names = self._reals if largest < 1 else self._unbounded(self._reals)
            return self._changed(names, lambda x: largest * self._random.uniform(least, 1, x.shape))

        if self._constants.selects:
            negative = self._changed(self._unbounded(self._reals), lambda x: -self._random.uniform(5, 20, x.shape))
            yield "negative values, of which nothing may be selected", negative
        if not self._is_large:
            yield "values up to ±100", up_to(100)
            yield "values up to 10,000", up_to(1e4, least=0)
            yield "values below ±0.0001", up_to(1e-4)

    def _large_integers(self) -> Iterator[Variation]:
        names = self._not_ids(self._unbounded(self._integers))
        for bits in _INTEGER_BITS:
            wide = [name for name in names if _holds(self._feed[name], 2 ** (bits + 1) - 1)]
            yield f"integers beyond 2^{bits}", {name: self._beyond(bits, self._feed[name]) for name in wide}
        signed = [name for name in names if _holds(self._feed[name], -(2**31))]
        yield "integers below -2^24", {name: -self._beyond(24, self._feed[name]) for name in signed}
        narrow = [name for name in names if self._feed[name].dtype.kind in "iu" and self._feed[name].itemsize < 4]
        limits = self._changed(
            narrow, lambda x: self._random.choice([np.iinfo(x.dtype).min, np.iinfo(x.dtype).max], x.shape)
        )
        yield "integers at the limits of their type", limits

    def _beyond(self, bits: int, like: Array) -> Array:
        """Half of them lie just below a multiple of a divisor, where a quotient in floating point rounds up."""
        drawn = self._random.integers(2**bits, 2**bits + 2 ** (bits - 1), like.shape)
        divisors = self._random.choice([each for each in self._constants.divisors if each < 2**bits] or [2], like.shape)
        return np.where(self._some(like, 0.5), drawn - drawn % divisors - 1, drawn | 1).astype(like.dtype)

    def _each_alone(self) -> Iterator[Variation]:
        """One input changes while the others stay, as a flag, a mode or a mask of real numbers does."""
        if len(self._other_sizes) < 2:
            return
        for name in [*self._settings, *self._masks, *self._data * (not self._is_large)][:_MAX_SINGLED_OUT]:
            usage, array = self._usages[name], self._feed[name]
            own = [*usage.compared, -1] if name in self._settings else []
            own = [each for each in own if abs(each) <= _LARGEST_AS_A_SIZE or not usage.decides_sizes]
            for value in list(dict.fromkeys([0, 1, *own]))[:_MAX_CONSTANTS]:
                if self._may_be(name, value):
                    yield f"{name} at {value:.9g}", {name: np.full_like(array, value)}


def _holds(array: Array, value: float) -> bool:
    """Whether the array's type has this value."""
    if array.dtype.kind == "f":
        return not math.isfinite(value) or abs(value) <= float(np.finfo(array.dtype).max)
    least, most = (0, 1) if array.dtype.kind == "b" else (np.iinfo(array.dtype).min, np.iinfo(array.dtype).max)
    return least <= value <= most and value % 1 == 0
