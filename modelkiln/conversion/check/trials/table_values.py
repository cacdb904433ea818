"""Values for inputs that are looked up in a vocabulary or sorted into buckets."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from modelkiln.conversion.check.trials.input_usage import Usage
from modelkiln.conversion.core.tensors import Array

_WORDS = ("the", "kiln", "Model 42", "naïve", "ÉTÉ", "", "not in the vocabulary")
_MOST_ROWS = 512
_MOST_ELEMENTS = 2**18
_UNKNOWN_SHARE = 0.25
_UNKNOWN_RUN = 8  # Consecutive integers fall in different buckets for unknown keys.


def rows_to_cover(usages: Mapping[str, Usage], row_sizes: Mapping[str, Sequence[int]]) -> int:
    """The batch size that has room for every key and boundary, within limits. It is 0 if there are none."""
    widths = {name: max(math.prod(shape), 1) for name, shape in row_sizes.items()}
    counts = {name: len(usage.keys) + 2 * len(usage.boundaries) for name, usage in usages.items()}
    wanted = [math.ceil(2 * (count + 4 * _UNKNOWN_RUN) / widths[name]) for name, count in counts.items() if count]
    return min(max(wanted), _MOST_ROWS, max(_MOST_ELEMENTS // sum(widths.values()), 1)) if wanted else 0


def from_vocabulary(random: np.random.Generator, shape: list[int], dtype: str, usage: Usage, *, unknown: bool) -> Array:
    """Keys, none of them twice until all have come. With `unknown`, also markers and values that are no key."""
    keys = _within(usage.keys, dtype) or (list(_WORDS) if dtype == "string" else [0])
    size = math.prod(shape)
    others = _dealt(random, _unknown_keys(keys, dtype, usage), int(size * _UNKNOWN_SHARE + 0.5) if unknown else 0)
    return random.permutation(np.concatenate([_dealt(random, keys, size - len(others)), others])).reshape(shape)


def around_boundaries(random: np.random.Generator, shape: list[int], dtype: str, boundaries: Sequence[float]) -> Array:
    """Values on each boundary and just to either side of it, and one inside each bucket."""
    edges = np.array([each for each in boundaries if math.isfinite(each)] or [0], np.float32)
    # A step of at least 1e-30 keeps clear of the denormal numbers, which runtimes may take for 0.
    step = np.maximum(np.spacing(np.abs(edges)), 1e-30 if np.dtype(dtype).kind == "f" else 1)
    values = np.concatenate([edges, edges - step, edges + step, (edges[:-1] + edges[1:]) / 2])
    return _dealt(random, _within(values.tolist(), dtype) or [0], math.prod(shape)).reshape(shape)


def _unknown_keys(keys: list[Any], dtype: str, usage: Usage) -> list[Any]:
    if dtype == "string":
        return list(_WORDS)
    lowest, highest = min(keys), max(keys)
    between = sorted({key + 1 for key in keys}.difference(keys))[:_UNKNOWN_RUN]
    markers = [int(each) for each in usage.compared if abs(each) < 2**31]
    beyond = range(highest + 1, highest + 1 + _UNKNOWN_RUN)
    return _within(list(dict.fromkeys([-1, 0, *markers, lowest - 1, lowest - 2, *between, *beyond])), dtype)


def _within(values: Sequence[Any], dtype: str) -> list[Any]:
    """The values that the type can hold."""
    if dtype == "string" or np.dtype(dtype).kind not in "iu":
        return list(values)
    limits = np.iinfo(dtype)
    return [int(value) for value in values if limits.min <= value <= limits.max]


def _dealt(random: np.random.Generator, values: list[Any], count: int) -> Array:
    return random.permutation(np.resize(random.permutation(np.array(values, object)), count))
