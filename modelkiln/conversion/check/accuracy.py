"""How close a reduced model or an engine has to stay to the original."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from modelkiln.contract.errors import listed
from modelkiln.contract.options import Precision, ValidationOptions
from modelkiln.contract.report import OutputCheck, Validation
from modelkiln.conversion.check.approximation import APPROXIMATION_ERROR
from modelkiln.conversion.check.difference import Tolerance, compare
from modelkiln.conversion.sources.interface import Array, Tensors

_LEAST_SPREAD = 0.01  # Of a tensor's size. Below that, its size counts instead.
_VALUES_FOR_A_SCALE = 32
# Of an output's largest value over all trials.
_FLOOR = 1e-5
_APPROXIMATED_FLOOR = 1e-2
_SMALL_COLUMNS = (1e-4, 0.05)  # The range of a column's largest value, as a share of the output's.
_SMALL_COLUMN_ALLOWANCE = 4  # They may carry some of the large columns' rounding.


@dataclass(frozen=True)
class Limits:
    typical: float  # The root-mean-square error, as a share of the output's spread.
    largest: float  # The largest error, as a share of the output's largest value.
    unequal: float  # The share of an integer output that may differ.


LIMITS: dict[Precision, Limits] = {
    # Real numbers get the usual tolerance. A tie cannot be traced here, so a rare one is allowed for.
    "fp32": Limits(typical=0, largest=0, unequal=0.001),
    "fp16": Limits(typical=0.01, largest=0.02, unequal=0.01),
    "bf16": Limits(typical=0.05, largest=0.1, unequal=0.05),
    "int8": Limits(typical=0.15, largest=0.5, unequal=0.1),
}


def relative_error(expected: Array, actual: Array, least_spread: float = 0) -> float:
    """Against the spread, since an offset that all values share carries no information."""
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


def check_outputs(
    expected: Sequence[Tensors],
    actual: Sequence[Tensors],
    precision: Precision,
    options: ValidationOptions,
    approximated: Collection[str] = (),
    resolution: float = 0,
    steps: Mapping[str, float] | None = None,
) -> list[OutputCheck]:
    """Compare each output over all trials. `approximated` are those of a sigmoid or the like."""
    return [
        _check(
            name,
            [(wanted[name], got[name]) for wanted, got in zip(expected, actual, strict=True)],
            LIMITS[precision],
            Tolerance(options, resolution, (steps or {}).get(name, 0), _floor(expected, name, name in approximated)),
        )
        for name in expected[0]
    ]


def _floor(expected: Sequence[Tensors], name: str, is_approximated: bool) -> float:
    """The error that is allowed however small a value is. It shrinks with the output, or zeros would pass."""
    arrays = [trial[name] for trial in expected if trial[name].dtype.kind == "f"]
    largest = max((float(np.abs(array[np.isfinite(array)]).max(initial=0)) for array in arrays), default=0)
    return min(APPROXIMATION_ERROR, largest * (_APPROXIMATED_FLOOR if is_approximated else _FLOOR))


def validation_from(checks: list[OutputCheck], facts: Validation) -> Validation:
    """`facts` describes the trials."""
    faults = [
        f"{check.name} is off by up to {check.max_abs_error:.3g}, {check.tolerance_used:.3g} times what is allowed"
        if check.max_abs_error is not None and check.tolerance_used is not None
        else f"{check.name} has another shape, other classes, or NaN or infinity"
        for check in checks
        if not check.passed
    ]
    reason = f"{listed(faults)}." if faults else None
    return facts.model_copy(update={"verdict": "failed" if faults else "passed", "reason": reason, "outputs": checks})


def _check(name: str, pairs: list[tuple[Array, Array]], limits: Limits, tolerance: Tolerance) -> OutputCheck:
    differences = [compare(expected, actual, tolerance) for expected, actual in pairs]
    error, kind = max(entry.max_abs_error for entry in differences), pairs[0][0].dtype.kind
    is_ours = (tolerance.options.atol, tolerance.options.rtol) == (None, None)
    if kind in "biu" and not tolerance.step and math.isfinite(error):
        used = (1 - agreement(pairs)) / _share_that_may_differ(pairs, limits)
    elif kind == "f" and limits.typical and is_ours and math.isfinite(error):
        every = np.concatenate([expected[np.isfinite(expected)].astype(np.float64) for expected, _ in pairs])
        used = max(_share_used(expected, actual, every, limits) for expected, actual in pairs)
        used = max(used, _error_of_small_columns(pairs) / (_SMALL_COLUMN_ALLOWANCE * limits.typical))
    else:
        used = max(entry.tolerance_used for entry in differences)
    return OutputCheck(
        name=name,
        max_abs_error=error if math.isfinite(error) else None,
        tolerance_used=used if math.isfinite(used) else None,
        passed=used <= 1,
        top1_agreement=top1_agreement(pairs),
    )


def _share_that_may_differ(pairs: list[tuple[Array, Array]], limits: Limits) -> float:
    """At most half of what is not the commonest value, or a mask that is all background would pass."""
    _, counts = np.unique(np.concatenate([expected.ravel() for expected, _ in pairs]), return_counts=True)
    rare = 1 - float(counts.max() / counts.sum()) if len(counts) > 1 else math.inf
    return min(limits.unequal, rare / 2)


def _share_used(expected: Array, actual: Array, every: Array, limits: Limits) -> float:
    """A trial with few values shows too little of the output's range, so `every` trial's values stand for that."""
    finite = np.isfinite(expected)
    scale = every if expected.size < _VALUES_FOR_A_SCALE else expected[finite].astype(np.float64)
    if not scale.size:
        return 0
    largest = float(np.abs(actual[finite].astype(np.float64) - expected[finite]).max(initial=0)) / float(
        np.abs(scale).max(initial=1e-30)
    )
    return max(relative_error(expected, actual, float(scale.std())) / limits.typical, largest / limits.largest)


def _error_of_small_columns(pairs: list[tuple[Array, Array]]) -> float:
    """The relative error of the columns that the others' size would hide, such as scores beside boxes."""
    if len({expected.shape[-1:] for expected, _ in pairs}) > 1 or pairs[0][0].ndim < 2 or not pairs[0][0].shape[-1]:
        return 0
    expected, actual = (
        np.concatenate([each.reshape(-1, each.shape[-1]) for each in side]) for side in zip(*pairs, strict=True)
    )
    sizes = np.abs(np.where(np.isfinite(expected), expected, 0)).max(axis=0, initial=0)
    is_small = (sizes > _SMALL_COLUMNS[0] * sizes.max()) & (sizes < _SMALL_COLUMNS[1] * sizes.max())
    small = expected[:, is_small]
    # Unlikely classes are small by nature, and so are units that a ReLU leaves at zero most of the time.
    if sizes.max() <= 1 or small.size < _VALUES_FOR_A_SCALE or 2 * np.count_nonzero(small) < small.size:
        return 0
    return relative_error(small, actual[:, is_small])


def agreement(pairs: Sequence[tuple[Array, Array]]) -> float:
    count = sum(expected.size for expected, _ in pairs)
    return sum(int(np.sum(expected == actual)) for expected, actual in pairs) / count if count else 1


def top1_agreement(pairs: Sequence[tuple[Array, Array]]) -> float | None:
    """For an output that has a score for each class of each example, or the classes themselves."""
    if any(expected.shape != actual.shape or not expected.size for expected, actual in pairs):
        return None
    first = pairs[0][0]
    if first.dtype.kind in "iu" and first.ndim == 1:
        return agreement(pairs)
    if first.dtype.kind == "f" and first.ndim == 2 and first.shape[1] > 1:
        return agreement([(expected.argmax(1), actual.argmax(1)) for expected, actual in pairs])
    return None
