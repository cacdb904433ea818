"""Inputs that are moved a little, to show how far rounding alone moves the original."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np

from modelkiln.conversion.core.tensors import Array, Tensors

_MOVED_SHARE = 0.02
_STEPS_IN_A_RANGE = 255
_REPEATS = 8
_SMALL_CHANGE = 1e-3  # Of the largest value. A larger one may be a jump.
_JITTER = 2**-19


def with_other_rounding(feed: Tensors, quantised: Collection[str]) -> Iterator[Tensors]:
    """Feeds with a few values moved by one quantisation step.

    Two correct kernels round a value near the middle of a step differently, and the layers after it spread that.
    `quantised` has the integer inputs that count steps; a real input's step is taken from its range.
    """
    random = np.random.default_rng(0)

    def moved(name: str, array: Array) -> Array:
        if array.dtype.kind != "f" and name not in quantised:
            return array
        step = 1 if name in quantised else float(np.ptp(array)) / _STEPS_IN_A_RANGE
        chosen = random.random(array.shape) < max(_MOVED_SHARE, 2 * len(array) / array.size if array.ndim else 1)
        changed = array + step * random.choice([-1, 1], array.shape) * chosen
        return np.asarray(np.clip(changed, array.min(), array.max()), array.dtype)

    return ({name: moved(name, array) for name, array in feed.items()} for _ in range(_REPEATS))


def in_the_last_bit(feed: Tensors) -> Tensors:
    """A feed with each real number moved to its neighbour. Whole numbers stay, since they may be ids or padding."""
    random = np.random.default_rng(0)

    def nudge(array: Array) -> Array:
        towards = np.where(random.random(array.shape) < 0.5, -np.inf, np.inf).astype(array.dtype)
        return np.where(array == np.round(array), array, np.nextafter(array, towards))

    return {name: nudge(array) if array.dtype.kind == "f" else array for name, array in feed.items()}


def jittered(feed: Tensors) -> Iterator[Tensors]:
    """Feeds with every real number moved by a few steps of float32, zeros and whole numbers too."""
    random = np.random.default_rng(0)

    def moved(array: Array) -> Array:
        scale = np.where(array == 0, 1, np.abs(array))
        return np.asarray(array + scale * random.uniform(-_JITTER, _JITTER, array.shape), array.dtype)

    for _ in range(_REPEATS):
        yield {name: moved(array) if array.dtype.kind == "f" else array for name, array in feed.items()}


def noise_between(expected: Array, nudged: Array) -> float:
    """How much the original moves by itself. The rare element that jumps a threshold is left out."""
    if expected.shape != nudged.shape or expected.dtype.kind not in "fc":
        return 0
    with np.errstate(invalid="ignore"):
        changes = np.abs(nudged - expected).astype(np.float64)
    changes = changes[np.isfinite(changes)]
    if not changes.size:
        return 0
    usual = np.quantile(changes, 0.999, method="lower" if changes.size > 1000 else "higher")
    # Behind a sigmoid that is nearly always saturated, the few elements that move at all are all that there is to see.
    small = changes[changes <= _SMALL_CHANGE * np.abs(expected[np.isfinite(expected)]).max()]
    return float(max(usual, small.max(initial=0)))


def largest_change(expected: Array, moved: Iterable[Array]) -> float:
    """How far the original's result moves at most over several runs."""
    wide = expected.astype(np.float64)
    return max((float(np.abs(each - wide).max()) for each in moved if each.shape == wide.shape), default=0)
