"""The spread of each column of an output, so that a large column or an offset cannot hide the error of another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from modelkiln.conversion.core.tensors import Array

_LEAST_ROWS = 3
_LEAST_UNCUT_ROWS = 8
_FEW_ROWS = 1024  # Up to here, repeated rows are counted once. A few samples are repeated to fill batches.
_CONSTANT = 1e-6  # Of a column's size. A smaller spread may be the rounding of float32.
_LEAST_SPREAD = 1e-4  # Of a column's size, and of 1 or the output's size if that is less.
_NEAR_A_BOUND = 0.05
_MANY_CLASSES = 8
_MANY_UNITS = 32
_SUM_ERROR = 0.01
_ROUNDING_STEPS = 4


@dataclass(frozen=True)
class Columns:
    """An output's slices along one axis, with the spread of each over the rows of all trials."""

    axis: int | None  # None if the whole output is one column.
    spreads: Array  # Infinite for a column that cannot be judged by itself.
    excused: Array  # The error that the original's own rounding explains.
    rows: int
    calls: int

    def relative_error(self, expected: Array, actual: Array) -> float:
        """The worst column's root-mean-square error in one call, as a share of its spread."""
        with np.errstate(invalid="ignore"):
            errors = _as_rows(np.where(np.isfinite(expected), actual - expected, 0), self.axis)
        if not errors.size:
            return 0
        worst = np.max((np.sqrt(np.mean(np.square(errors), axis=0)) - self.excused) / self.spreads)
        # The worst of many estimates from few rows lies above the truth by about these factors.
        of_errors = 1 + math.sqrt(math.log(len(self.spreads) * self.calls) / len(errors))
        of_spreads = math.pow(4 * len(self.spreads), 1 / (self.rows - 1))
        return max(float(worst), 0) / of_errors / of_spreads


def columns_of(expected: Sequence[Array], resolution: float = 0) -> list[Columns]:
    """The columns along each axis of a fixed size, other than the batch. `resolution` is the original's."""
    ranks = {array.ndim for array in expected}
    last = max(ranks) - 1
    axes = range(min(1, last), last + 1) if len(ranks) == 1 and last >= 0 else ()
    fixed: list[int | None] = [axis for axis in axes if len({array.shape[axis] for array in expected}) == 1]
    found = []
    # A vector may be one example's columns, or one column for a batch.
    for axis in fixed if fixed and last else [*fixed, None]:
        rows = np.concatenate([_as_rows(array, axis) for array in expected])
        rows = rows[np.isfinite(rows).all(axis=1) & rows.any(axis=1)]  # Rows of zeros are padding.
        if len(rows) <= _FEW_ROWS:
            rows = np.array(list({row.tobytes(): row for row in rows}.values()))
        if len(rows) >= _LEAST_ROWS:
            sizes = np.abs(rows).max(axis=0).astype(np.float64)
            excused = _ROUNDING_STEPS * resolution * sizes
            found.append(Columns(axis, _spreads(rows, sizes), excused, len(rows), len(expected)))
    return found


def _as_rows(array: Array, axis: int | None) -> Array:
    if axis is None or not array.shape[axis]:
        return array.reshape(-1, 1)
    return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])


def _spreads(rows: Array, sizes: Array) -> Array:
    own = rows.std(axis=0, dtype=np.float64)
    lowest, highest = rows.min(axis=0), rows.max(axis=0)
    spreads = np.maximum(own, _LEAST_SPREAD * np.maximum(sizes, min(sizes.max(), 1)))

    # A class that is rarely or nearly always present varies little by nature, so the other probabilities set its scale.
    is_a_probability = (lowest >= 0) & (highest <= 1)
    spreads[_is_a_rare_class(rows, is_a_probability)] = spreads[is_a_probability].max(initial=0)

    # So does a unit that is mostly cut off, as by a ReLU. Its range shows its spread before the cut.
    uncut = np.minimum(np.sum(rows > lowest, axis=0), np.sum(rows < highest, axis=0))
    is_sparse = 2 * uncut < len(rows)
    spreads = np.where(is_sparse, np.maximum(spreads, highest.astype(np.float64) - lowest), spreads)
    # In a wide layer of such units, a weak one is a feature like the rest, and no quantity in its own right.
    is_rectified = (lowest == 0) & (np.sum(rows == 0, axis=0) > 1)
    if is_rectified.sum() >= _MANY_UNITS:
        spreads[is_rectified] = np.maximum(spreads[is_rectified], np.median(spreads[is_rectified]))
    judged: Array = np.where((own <= _CONSTANT * sizes) | (is_sparse & (uncut < _LEAST_UNCUT_ROWS)), np.inf, spreads)
    return judged


def _is_a_rare_class(rows: Array, is_a_probability: Array) -> Array:
    """Which columns stay near 0 or 1 as a rare class does, and not as a quantity in small units does."""
    distances = np.minimum(rows, 1 - rows)
    is_near: Array = is_a_probability & (2 * np.sum(distances < _NEAR_A_BOUND, axis=0) > len(rows))
    sums_to_one = np.allclose(rows[:, is_a_probability].sum(axis=1, dtype=np.float64), 1, atol=_SUM_ERROR)
    if sums_to_one or is_near.sum() >= _MANY_CLASSES:
        return is_near
    has_a_long_tail: Array = distances.std(axis=0, dtype=np.float64) > distances.mean(axis=0, dtype=np.float64)
    return is_near & has_a_long_tail
