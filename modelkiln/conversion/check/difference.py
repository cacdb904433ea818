"""Compare one tensor with the original's, within an allowance that follows the tensor's own scale."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from modelkiln.contract.options import ValidationOptions
from modelkiln.conversion.check.loss_budget import LossBudget
from modelkiln.conversion.core.tensors import Array

# Of the element plus the tensor's scale, since an element near zero carries the rounding of the large ones that
# cancelled in it. Rounding alone moves a trained DeepLab's logits by half of this.
_RELATIVE = 1e-4
_SCALE_OVER_TYPICAL = 10
_ROWS_FOR_A_COLUMN_SCALE = 8
_OF_LARGEST = 1e-6  # About eight float32 steps of the largest element.
_ROUNDING_STEPS = 4  # For an original that computes in less than float32.
_QUANTISATION_STEPS = 1.01
_NOISE_MULTIPLE = 8
_NOISE_CAP = 1e-2  # Of the largest element. A model that is noisier than this cannot be told from a wrong one.
_ROUNDING_MULTIPLE = 2
_ROUNDING_CAP_STEPS = 12  # Of 255.
_BLOCK = 2**16  # Elements.


@dataclass(frozen=True)
class Difference:
    """How one tensor of one call differs from the original's."""

    max_abs_error: float
    tolerance_used: float
    description: str
    is_cumulative: bool = False  # Whether the shares that all calls use add up.

    @property
    def acceptable(self) -> bool:
        return self.tolerance_used <= 1


@dataclass(frozen=True)
class Allowance:
    """The error that one tensor may have. docs/validation.md explains each term."""

    options: ValidationOptions
    resolution: float = 0
    step: float = 0
    floor: float = 0
    noise: float = 0
    rounding: float = 0  # How far a quantised original moves when some of its roundings fall the other way.
    budget: LossBudget | None = None

    @property
    def is_the_callers(self) -> bool:
        return self.options.atol is not None or self.options.rtol is not None

    def within_a_sequence(self, calls: Sequence[Array]) -> "Allowance":
        """The allowance in consecutive calls. They are pieces of one signal, and a silent one has its rounding too."""
        if len(calls) < 2 or calls[0].dtype.kind != "f":
            return self
        peaks = [float(np.abs(array[np.isfinite(array)]).max(initial=0)) for array in calls]
        return replace(self, floor=self.floor + _OF_LARGEST * statistics.median_low(peaks))

    def allowed(self, expected: Array) -> Array:
        share, base = self.terms(expected)
        allowed: Array = share * np.abs(expected) + base
        return allowed

    def terms(self, expected: Array) -> tuple[float, Array | float]:
        """What an element may be off by: a share of its own size, and an amount that is the same down each column."""
        if self.is_the_callers:
            return self.options.rtol or 0, self.options.atol or 0
        sizes = np.abs(expected)
        nonzero = sizes[sizes > 0]
        typical, largest = (
            (float(np.median(nonzero, overwrite_input=True)), float(nonzero.max())) if nonzero.size else (0, 0)
        )
        # A few large values, or columns of them, must not hide errors in the rest: boxes beside scores, say.
        columns = sizes.reshape(-1, sizes.shape[-1])
        by_column = columns.max(axis=0).astype(np.float64) if len(columns) >= _ROWS_FOR_A_COLUMN_SCALE else typical
        scale = np.minimum(largest, _SCALE_OVER_TYPICAL * np.minimum(typical, by_column))
        return _RELATIVE, (
            _RELATIVE * scale
            + (_OF_LARGEST + _ROUNDING_STEPS * self.resolution) * largest
            + _QUANTISATION_STEPS * self.step
            + min(_NOISE_MULTIPLE * self.noise, _NOISE_CAP * largest)
            + min(_ROUNDING_MULTIPLE * self.rounding, max(_ROUNDING_CAP_STEPS * self.step, _NOISE_CAP * largest))
            + self.floor
        )


def compare(expected: Array, actual: Array, allowance: Allowance) -> Difference:
    if actual.shape != expected.shape:
        return _outright(f"has the shape {list(actual.shape)}, where the original's is {list(expected.shape)}")
    if actual.dtype != expected.dtype:
        return _outright(f"is {actual.dtype}, where the original's is {expected.dtype}")
    if expected.dtype.kind in "biuO" and not allowance.step:  # A quantised output's integers count steps.
        return _compare_exactly(expected, actual, allowance.budget)

    budget = allowance.budget if expected.dtype.kind == "f" and not allowance.is_the_callers else None
    if expected.dtype != np.float32 or not _fits_twice(expected):
        expected, actual = _widened(expected), _widened(actual)
    finite = np.isfinite(expected)
    if not (np.array_equal(finite, np.isfinite(actual)) and np.array_equal(expected[~finite], actual[~finite], True)):
        return _outright("has NaN or infinity in other places than the original")
    if budget and budget.limits.typical:
        expected, actual = _widened(expected), _widened(actual)
        share = budget.share_used(expected, actual)
        error = float(np.abs(actual[finite] - expected[finite]).max(initial=0))
        return Difference(error, share, f"is off by up to {error:.3g}, {share:.3g} times what is allowed")
    if not finite.all():
        expected, actual = np.where(finite, expected, 0), np.where(finite, actual, 0)
    if np.array_equal(expected, actual):
        return Difference(0, 0, "is equal")
    parts = list(_in_blocks(np.atleast_1d(expected), np.atleast_1d(actual), allowance))
    worst = max(parts, key=lambda part: part.tolerance_used)
    return replace(worst, max_abs_error=max(part.max_abs_error for part in parts))


def _in_blocks(expected: Array, actual: Array, allowance: Allowance) -> Iterator[Difference]:
    """The difference of each block of rows. Only a block at a time is held in double precision."""
    share, base = allowance.terms(expected)
    expected, actual = (array.reshape(-1, np.size(base)) for array in (expected, actual))
    rows = max(_BLOCK // np.size(base), 1)
    for start in range(0, len(expected), rows):
        wanted, got = (_widened(array[start : start + rows]) for array in (expected, actual))
        errors = np.abs(got - wanted)
        used = errors / np.maximum(share * np.abs(wanted) + base, np.finfo(np.float32).tiny)
        worst = np.unravel_index(used.argmax(), used.shape)
        description = f"is {got[worst]:.7g} where the original has {wanted[worst]:.7g}"
        yield Difference(float(errors.max()), float(used[worst]), description)


def _fits_twice(array: Array) -> bool:
    """Whether two of its values can be added in its own type, as they are for a median."""
    return bool(max(array.max(initial=0), -array.min(initial=0)) < np.finfo(array.dtype).max / 2)


def _widened(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)


def wrong_places(expected: Array, actual: Array, allowance: Allowance) -> Array:
    """A mask of the elements that are too far off, in two arrays of one shape and type."""
    if expected.dtype.kind != "f":
        return np.asarray(expected != actual)
    finite = np.isfinite(expected)
    with np.errstate(invalid="ignore"):
        errors = np.abs(actual.astype(np.float64) - expected)
    allowed = allowance.allowed(np.atleast_1d(np.where(finite, expected, 0)).astype(np.float64)).reshape(expected.shape)
    return np.where(finite, ~(errors <= allowed), (expected != actual) & ~(np.isnan(expected) & np.isnan(actual)))


def _compare_exactly(expected: Array, actual: Array, budget: LossBudget | None) -> Difference:
    wrong = np.asarray(expected != actual)
    if not wrong.any():
        return Difference(0, 0, "is equal")
    description = (
        f"is {actual[wrong].flat[0]} where the original has {expected[wrong].flat[0]} "
        f"({wrong.sum()} of {wrong.size} values differ)"
    )
    if expected.dtype.kind == "O":
        return _outright(description)
    error = float(np.abs(actual.astype(float) - expected.astype(float)).max())
    return Difference(error, int(wrong.sum()) / budget.unequal_values if budget else math.inf, description, True)


def _outright(description: str) -> Difference:
    return Difference(math.inf, math.inf, description)
