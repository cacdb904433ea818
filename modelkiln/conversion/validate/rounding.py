"""How far a quantised model's results move when some of its roundings fall the other way.

Two correct kernels round a value that lies near the middle of a step differently, and the layers after it spread
that. Moving a few input values by one step does the same to the original itself.
"""

from collections.abc import Collection, Iterator

import numpy as np

from modelkiln.conversion.sources.interface import Array, Tensors

_MOVED_SHARE = 0.02
_STEPS_IN_A_RANGE = 255
_REPEATS = 8


def with_other_rounding(feed: Tensors, quantised: Collection[str]) -> Iterator[Tensors]:
    """`quantised` has the integer inputs that count steps; a real input's step is taken from its range."""
    random = np.random.default_rng(0)

    def moved(name: str, array: Array) -> Array:
        if array.dtype.kind != "f" and name not in quantised:
            return array
        step = 1 if name in quantised else float(np.ptp(array)) / _STEPS_IN_A_RANGE
        chosen = random.random(array.shape) < max(_MOVED_SHARE, 2 * len(array) / array.size if array.ndim else 1)
        changed = array + step * random.choice([-1, 1], array.shape) * chosen
        return np.asarray(np.clip(changed, array.min(), array.max()), array.dtype)

    return ({name: moved(name, array) for name, array in feed.items()} for _ in range(_REPEATS))
