"""Notice a tensor whose agreement would show little."""

from collections.abc import Sequence

import numpy as np

from modelkiln.conversion.core.tensors import Array

_FLAT = 1e-3  # Of the largest value: ten times the relative tolerance.
_SATURATED_SHARE = 0.9
_LEAST_OVER_FLOOR = 50


def weakness(arrays: Sequence[Array], floor: float = 0) -> str | None:
    """What is weak about one tensor's values over all trials, or None. `floor` is the error allowed near zero."""
    filled = [array for array in arrays if array.size]
    if not filled:
        return "empty"
    if filled[0].dtype.kind == "O":
        return "constant" if len({value for array in filled for value in array.flat}) == 1 else None
    values = np.concatenate([np.ravel(array.real).astype(np.float64) for array in filled])
    values = values[np.isfinite(values)]
    if not values.size:
        return "NaN or infinite"
    largest = np.abs(values).max()
    if np.ptp(values) <= _FLAT * largest or _same_for_every_example(filled, _FLAT * largest):
        return "constant"
    if largest < _LEAST_OVER_FLOOR * floor:
        return "too close to zero"
    at_a_bound = np.isclose(np.abs(values), 1, atol=1e-4) | (np.abs(values) < 1e-4)
    if filled[0].dtype.kind == "f" and 0.99 < largest <= 1 + 1e-4 and at_a_bound.mean() > _SATURATED_SHARE:
        return "saturated"
    return None


def _same_for_every_example(arrays: list[Array], margin: float) -> bool:
    if len(arrays) < 2 or len({array.shape[1:] for array in arrays}) > 1 or arrays[0].ndim < 2:
        return False
    rows = np.concatenate(arrays).real.astype(np.float64)
    return bool((np.ptp(rows, axis=0) <= margin).all())
