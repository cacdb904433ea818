"""The error that reduced precision may cause in an output, measured against the output's own spread."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from modelkiln.conversion.core.tensors import Array

_LEAST_SPREAD = 0.01  # Of a tensor's size. Below that, its size counts instead.
_VALUES_FOR_A_SCALE = 32
_SMALL_COLUMNS = (1e-4, 0.05)  # The range of a column's largest value, as a share of the output's.
_SMALL_COLUMN_ALLOWANCE = 4  # They may carry some of the large columns' rounding.


@dataclass(frozen=True)
class LossLimits:
    """The limits on a precision's error."""

    typical: float  # The root-mean-square error, as a share of the output's spread.
    largest: float  # The largest error, as a share of the output's largest value.
    unequal: float  # The share of an integer output that may differ.


@dataclass(frozen=True)
class LossBudget:
    """The limits for one output, with the figures of its values over all trials that they are measured against."""

    limits: LossLimits
    unequal_values: float = 0  # How many integers may differ, in all trials together.
    spread: float = 0
    largest: float = 0
    small_columns: Array | None = None  # A mask of the columns that the others' size would hide.
    small_spread: float = 0

    @classmethod
    def of(cls, expected: Sequence[Array], limits: LossLimits) -> Self:
        every = np.concatenate([array.ravel() for array in expected])
        if every.dtype.kind in "biu":
            # At most half of what is not the commonest value, or a mask that is all background would pass.
            counts = np.unique(every, return_counts=True)[1]
            rare = every.size - int(counts.max()) if len(counts) > 1 else math.inf
            return cls(limits, unequal_values=min(limits.unequal * every.size, rare / 2))
        finite = every[np.isfinite(every)] if every.dtype.kind == "f" else np.zeros(0)
        if not finite.size:
            return cls(limits)
        spread, largest = float(finite.std(dtype=np.float64)), float(np.abs(finite).max())
        return cls(limits, 0, spread, largest, *_small_columns(expected, largest))

    def share_used(self, expected: Array, actual: Array) -> float:
        """The error of one call's real numbers, as a share of what is allowed. Both are finite in the same places."""
        finite = np.isfinite(expected)
        wanted, errors = expected[finite], np.abs(actual[finite] - expected[finite])
        if not errors.any():
            return 0
        # A call with few values shows too little of the output's range, so all trials stand for that.
        is_few = expected.size < _VALUES_FOR_A_SCALE
        spread, largest = (self.spread, self.largest) if is_few else (0, float(np.abs(wanted).max()))
        used = max(
            relative_error(expected, actual, spread) / self.limits.typical,
            float(errors.max()) / max(largest, 1e-30) / self.limits.largest,
        )
        if self.small_columns is None:
            return used
        small = relative_error(expected[..., self.small_columns], actual[..., self.small_columns], self.small_spread)
        return max(used, small / (_SMALL_COLUMN_ALLOWANCE * self.limits.typical))


def _small_columns(expected: Sequence[Array], largest: float) -> tuple[Array | None, float]:
    """The mask and the spread of the columns that are far smaller than the rest, such as scores beside boxes."""
    # Among probabilities, the unlikely classes are small by nature.
    if largest <= 1 or len({array.shape[-1:] for array in expected}) > 1 or expected[0].ndim < 2:
        return None, 0
    rows = np.concatenate([array.reshape(-1, array.shape[-1]) for array in expected])
    rows = np.where(np.isfinite(rows), rows, 0)
    sizes = np.abs(rows).max(axis=0).astype(np.float64)
    is_small = (sizes > _SMALL_COLUMNS[0] * largest) & (sizes < _SMALL_COLUMNS[1] * largest)
    small = rows[:, is_small]
    if small.size < _VALUES_FOR_A_SCALE or 2 * np.count_nonzero(small) < small.size:  # Units that a ReLU keeps at 0.
        return None, 0
    return is_small, float(small.std(dtype=np.float64))


def relative_error(expected: Array, actual: Array, least_spread: float = 0) -> float:
    """The root-mean-square error over the spread, since an offset that all values share carries no information."""
    if expected.shape != actual.shape:
        return math.inf
    finite = np.isfinite(expected)
    wanted, got = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
    if not np.isfinite(got).all():
        return math.inf
    error = _root_mean_square(got - wanted)
    return error and error / max(float(wanted.std()), _LEAST_SPREAD * _root_mean_square(wanted), least_spread, 1e-30)


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values)))) if values.size else 0
