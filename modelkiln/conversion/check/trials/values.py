"""Seeded input values that reach the whole model."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.check.trials import table_values
from modelkiln.conversion.check.trials.input_usage import Usage
from modelkiln.conversion.core.original import Lengths
from modelkiln.conversion.core.tensors import Array, Tensors

_CHANNEL_COUNTS = (1, 3, 4)
_MOST_SETTINGS = 8


@dataclass(frozen=True)
class Style:
    """How far the values of one trial range. A model's own scale is often unknown, so trials differ in it."""

    name: str
    reals: tuple[float, float]
    pixels: tuple[float, float]
    integers: tuple[int, int]
    padded: bool = False
    negative_ids: bool = False
    id_fraction: float = 1
    normalised: bool = False  # Whether an input gets the range that its normalisation implies, if it has one.
    ordered: bool = False  # Whether a list of integers rises, as segment ids and row splits must.
    choice: int = 0  # Which constant a single integer gets, of those that it is compared with.
    unknown_keys: bool = True  # Whether some values are missing from their vocabulary, which a model may refuse.
    at_boundaries: bool = False  # Whether values lie on and beside the boundaries of their buckets.


UNIT = Style("values in 0…1", (0, 1), (0, 1), (0, 1))
SIGNED = Style("signed values with zero padding", (-2.5, 2.5), (-1, 1), (-9, 9), padded=True, choice=1)
WIDE = Style("wide values", (-12, 12), (0, 255), (-100, 100), choice=2)
NEGATIVE_IDS = Style("negative ids", (-1, 1), (0, 1), (-9, 9), negative_ids=True)
NORMALISED = Style("values in the range that the model normalises", (-1, 1), (0, 1), (1, 9), normalised=True)
EVERY_KEY = Style("vocabularies and boundaries, with unknown keys", (0, 1), (0, 1), (0, 1), at_boundaries=True)
EVERY_KNOWN_KEY = replace(EVERY_KEY, name="vocabularies and boundaries", unknown_keys=False)
# For a model that refuses one of the above, or makes NaN or nothing of it.
PADDED_POSITIVE = Style("positive values with zero padding", (0.05, 3), (0, 1), (1, 9), padded=True, unknown_keys=False)
CAUTIOUS = (
    Style("small positive values", (0.1, 0.9), (0.1, 0.9), (1, 2), id_fraction=0.5, unknown_keys=False),
    Style("rising integers", (0.1, 0.9), (0.1, 0.9), (0, 3), ordered=True),
    # Thresholds this low let a detector find something in any picture.
    Style("values near zero", (1e-4, 1e-3), (0.1, 0.9), (0, 0), id_fraction=0),
)


def generate(
    specs: list[TensorSpec], sizes: dict[str, list[int]], usages: dict[str, Usage], style: Style, seed: int
) -> Tensors:
    random = np.random.default_rng(seed)
    feed, steps = {}, time_steps(sizes.values())
    for spec in specs:
        shape, usage = sizes[spec.name], usages[spec.name]
        if usage.offsets_into:
            array = offsets(random, shape, math.prod(sizes[usage.offsets_into]))
        elif usage.lengths:
            array = lengths(random, shape, usage.lengths, sizes)
        elif style.ordered and len(shape) == 1 and "int" in spec.dtype and not (usage.is_index or usage.is_length):
            array = offsets(random, shape, max(own[0] for own in sizes.values() if own))
        else:
            array = _values(random, spec, shape, usage, style, steps)
        feed[spec.name] = np.asarray(array, dtype=object if spec.dtype == "string" else spec.dtype)
    return feed


def time_steps(shapes: Iterable[Sequence[int]]) -> int | None:
    """The likely size of the axis that lengths count along."""
    return next((shape[1] for shape in shapes if len(shape) > 1 and shape[1] > 1), None)


def offsets(random: np.random.Generator, shape: Sequence[int], end: int) -> Array:
    """Integers that rise from 0 to `end`. Equal ones make an empty segment."""
    starts = np.sort(random.integers(0, end + 1, math.prod(shape)))
    starts[-1], starts[0] = end, 0
    return starts.reshape(shape)


def lengths(
    random: np.random.Generator, shape: Sequence[int], kind: Lengths, sizes: Mapping[str, Sequence[int]]
) -> Array:
    """Lengths of which one is full. That one is the first only if they must be sorted."""
    steps = sizes[kind.of][kind.axis]
    drawn = np.append(random.integers(1, max(steps, 1) + 1, math.prod(shape))[1:], steps)
    return np.resize(-np.sort(-drawn) if kind.are_sorted else random.permutation(drawn), shape)


def is_mask(name: str, dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "b" or (dtype.kind in "iu" and "mask" in name.lower())


def _values(
    random: np.random.Generator, spec: TensorSpec, shape: list[int], usage: Usage, style: Style, steps: int | None
) -> Array:
    if usage.boundaries and style.at_boundaries and not usage.keys:
        return table_values.around_boundaries(random, shape, spec.dtype, usage.boundaries)
    if usage.keys or spec.dtype == "string":
        return table_values.from_vocabulary(random, shape, spec.dtype, usage, unknown=style.unknown_keys)
    if usage.table_rows:
        return _pad(_ids(random, shape, usage.table_rows, style), style)
    kind = np.dtype(spec.dtype).kind
    if is_mask(spec.name, np.dtype(spec.dtype)):
        return _pad(random.random(shape) < 0.75, style)
    if kind in "iu" and not shape and (settings := [each for each in usage.compared if 1 < each < 2**31]):
        return np.asarray(settings[style.choice] if style.choice < len(settings) else 1)  # A mode, or a sample rate.
    if style.normalised and usage.normalisation:
        restored = usage.normalisation.restore(np.asarray(random.standard_normal(shape)))
        if restored is not None:
            return restored
    if kind in "iu" and usage.is_length and steps and shape[1:] in ([], [1]):
        lengths = np.asarray(random.integers(1, steps + 1, shape))
        lengths.flat[0] = steps  # Many graphs take the longest length for the size of the time axis.
        return lengths
    if is_image(shape) and (kind == "f" or spec.dtype == "uint8" or usage.is_pixels):
        low, high = (0, 255) if usage.is_pixels or kind != "f" else style.pixels
        return low + (min(high, 127) if spec.dtype == "int8" else high - low) * _images(random, shape)
    if kind in "iu":
        low, high = style.integers
        return _pad(np.asarray(random.integers(max(low, 0) if kind == "u" else low, high + 1, shape)), style)
    if not shape:  # A threshold, a temperature, a rate, or a size that a scale is derived from.
        fraction = random.uniform(0.3, 0.9)
        return np.asarray(usage.divides / fraction if usage.divides else fraction * min(style.reals[1], 1))
    if usage.decides_sizes and len(shape) == 1 and shape[0] <= _MOST_SETTINGS:  # A speed, which stretches the result.
        return random.uniform(0.3, 1.2, shape)
    low, high = (0, 255) if usage.is_pixels and style is not SIGNED else style.reals
    values = random.uniform(low, high, shape)
    return _pad(values, style) if len(shape) == 3 else values


def _ids(random: np.random.Generator, shape: list[int], rows: int, style: Style) -> Array:
    limit = max(int(rows * style.id_fraction), 1)
    ids = np.asarray(random.integers(-1 if style.negative_ids else 0, limit, shape))
    ids.flat[0] = -1 if style.negative_ids else limit - 1
    return ids


def _pad(values: Array, style: Style) -> Array:
    """Zero whole time steps: after the sequence in one row, before it in the next, inside it in the third."""
    if not style.padded or values.ndim < 2 or values.shape[1] < 3:
        return values
    steps = values.shape[1]
    run = steps // 3
    places = (slice(steps - run, None), slice(0, run), slice(run, 2 * run))
    if len(values) < len(places):  # Too few rows to give each place its own.
        values[:, [0, steps // 2, -1] if steps > 4 else [0]] = 0
        return values
    for row, place in enumerate(places):
        values[row::4, place] = 0
    return values


def is_image(shape: Sequence[int]) -> bool:
    if len(shape) == 3:
        return shape[2] == 3 and min(shape[:2]) >= 16
    return len(shape) == 4 and (
        (shape[3] in _CHANNEL_COUNTS and min(shape[1:3]) >= 4) or (shape[1] in _CHANNEL_COUNTS and min(shape[2:]) >= 4)
    )


def _images(random: np.random.Generator, shape: list[int]) -> Array:
    """Pictures in 0…1 with gradients, edges and grain: pooling averages plain noise into the same grey."""
    if len(shape) == 3:
        return _picture(random, *shape)
    if shape[3] in _CHANNEL_COUNTS:
        return np.stack([_picture(random, *shape[1:]) for _ in range(shape[0])])
    return np.ascontiguousarray(_images(random, [shape[0], *shape[2:], shape[1]]).transpose(0, 3, 1, 2))


def _picture(random: np.random.Generator, height: int, width: int, channels: int) -> Array:
    y, x = np.linspace(0, 1, height)[:, None], np.linspace(0, 1, width)[None, :]
    picture: Array = (y[..., None] * random.random(channels) + x[..., None] * random.random(channels)) / 2
    for number in range(8):
        centre, radius = random.random(2), random.uniform(0.08, 0.35, 2)
        down, across = np.abs(y - centre[0]) / radius[0], np.abs(x - centre[1]) / radius[1]
        rows, columns = _span(down[:, 0] < 1), _span(across[0] < 1)
        inside = down[rows] ** 2 + across[:, columns] ** 2 < 1 if number % 2 else np.ones((1, 1), bool)
        np.copyto(picture[rows, columns], random.random(channels), where=inside[..., None])
    return 0.9 * picture + 0.1 * random.random(picture.shape)


def _span(is_inside: Array) -> slice:
    first = int(is_inside.argmax())
    return slice(first, first + int(is_inside.sum()))
