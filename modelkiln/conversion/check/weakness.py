"""Notice a tensor whose agreement would show little."""

from collections.abc import Iterator, Sequence

import numpy as np

from modelkiln.conversion.core.tensors import Array

_FLAT = 1e-3  # Of the largest value: ten times the relative tolerance.
_SATURATED_SHARE = 0.9
_LEAST_OVER_FLOOR = 50
_BLOCK = 2**18  # Elements.


def weakness(arrays: Sequence[Array], floor: float = 0) -> str | None:
    """What is weak about one tensor's values over all trials, or None. `floor` is the error allowed near zero."""
    filled = [array for array in arrays if array.size]
    if not filled:
        return "empty"
    if filled[0].dtype.kind == "O":
        return "constant" if len({value for array in filled for value in array.flat}) == 1 else None
    extremes = [(float(block.min()), float(block.max())) for block in _finite_blocks(filled)]
    if not extremes:
        return "NaN or infinite"
    least, most = min(low for low, _ in extremes), max(high for _, high in extremes)
    largest = max(most, -least)
    if most - least <= _FLAT * largest or _same_for_every_example(filled, _FLAT * largest):
        return "constant"
    if largest < _LEAST_OVER_FLOOR * floor:
        return "too close to zero"
    if filled[0].dtype.kind == "f" and 0.99 < largest <= 1 + 1e-4 and _share_at_a_bound(filled) > _SATURATED_SHARE:
        return "saturated"
    return None


def _finite_blocks(arrays: list[Array]) -> Iterator[Array]:
    """All finite values in double precision, a few at a time."""
    for flat in (np.ravel(array.real) for array in arrays):
        for start in range(0, flat.size, _BLOCK):
            block = flat[start : start + _BLOCK].astype(np.float64)
            if (finite := block[np.isfinite(block)]).size:
                yield finite


def _share_at_a_bound(arrays: list[Array]) -> float:
    at_a_bound = total = 0
    for sizes in map(np.abs, _finite_blocks(arrays)):
        at_a_bound += int((np.isclose(sizes, 1, atol=1e-4) | (sizes < 1e-4)).sum())
        total += sizes.size
    return at_a_bound / total


def _same_for_every_example(arrays: list[Array], margin: float) -> bool:
    if len(arrays) < 2 or len({array.shape[1:] for array in arrays}) > 1 or arrays[0].ndim < 2:
        return False
    least = most = arrays[0][0].real
    for row in (row.real for array in arrays for row in array):
        least, most = np.minimum(least, row), np.maximum(most, row)
        if not (np.subtract(most, least, dtype=np.float64) <= margin).all():
            return False
    return True
