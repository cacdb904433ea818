"""The error that reduced precision may cause in an output, measured against the output's own spread."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from modelkiln.conversion.check.column_spread import Columns, columns_of
from modelkiln.conversion.core.tensors import Array

_LEAST_SPREAD = 0.01  # Of a tensor's size. Below that, its size counts instead.
_VALUES_FOR_A_SCALE = 32
_COLUMN_ALLOWANCE = 2  # The worst column may be this many times as far off as the whole output.
_CONTRAST_ALLOWANCE = 2  # So may the differences within a row.
_LEAST_CONTRAST = 1e-4  # Of a tensor's size. A smaller one may be the rounding of float32.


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
    columns: Sequence[Columns] = ()
    contrast: float = 0

    @classmethod
    def of(cls, expected: Sequence[Array], limits: LossLimits, resolution: float = 0) -> Self:
        """The budget for an output with these values. `resolution` is the original's own rounding step."""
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
        if not limits.typical:
            return cls(limits, 0, spread, largest)
        contrast = _root_mean_square(np.concatenate([_within_rows(array) for array in expected]))
        return cls(limits, 0, spread, largest, columns_of(expected, resolution), contrast)

    def share_used(self, expected: Array, actual: Array) -> float:
        """The error of one call's real numbers, as a share of what is allowed. Both are finite in the same places."""
        finite = np.isfinite(expected)
        wanted, errors = expected[finite], np.abs(actual[finite] - expected[finite])
        if not errors.any():
            return 0
        # A call with few values shows too little of the output's range, so all trials stand for that.
        is_few = expected.size < _VALUES_FOR_A_SCALE
        spread, largest = (self.spread, self.largest) if is_few else (0, float(np.abs(wanted).max()))
        return max(
            relative_error(expected, actual, spread) / self.limits.typical,
            float(errors.max()) / max(largest, 1e-30) / self.limits.largest,
            column_error(self.columns, expected, actual) / self.limits.typical,
            contrast_error(expected, actual, self.contrast if is_few else 0) / self.limits.typical,
        )


def column_error(columns: Sequence[Columns], expected: Array, actual: Array) -> float:
    """The worst column's error, scaled so that the limit on the whole output's `relative_error` applies to it."""
    return max((each.relative_error(expected, actual) for each in columns), default=0) / _COLUMN_ALLOWANCE


def contrast_error(expected: Array, actual: Array, least_contrast: float = 0) -> float:
    """The error of the differences along the last axis, scaled likewise.

    A term that all of an example's scores share widens each column's spread, and plays no part in their ranking.
    """
    with np.errstate(invalid="ignore"):
        error = _root_mean_square(_within_rows(actual - expected))
    size = _root_mean_square(expected[np.isfinite(expected)].astype(np.float64))
    contrast = max(_root_mean_square(_within_rows(expected)), least_contrast, _LEAST_CONTRAST * size, 1e-30)
    return error / contrast / _CONTRAST_ALLOWANCE


def _within_rows(array: Array) -> Array:
    """The values of the finite rows, each less its row's mean."""
    # A vector may be a batch, and a picture may be grey or smooth at no loss.
    if array.ndim not in (2, 3) or not array.size:
        return np.zeros(0)
    rows = array.reshape(-1, array.shape[-1])
    rows = rows[np.isfinite(rows).all(axis=1)].astype(np.float64)
    return np.ravel(rows - rows.mean(axis=1, keepdims=True))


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
