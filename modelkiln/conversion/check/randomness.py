"""Find the inputs at which a random model repeats itself exactly, such as a noise scale of 0."""

import math
from collections.abc import Sequence

import numpy as np

from modelkiln.contract.errors import listed
from modelkiln.conversion.check.reference import Pin, Reference
from modelkiln.conversion.core.errors import RunError, RunOutOfMemory
from modelkiln.conversion.core.state_loop import replay
from modelkiln.conversion.core.tensors import BATCH, Tensors
from modelkiln.conversion.core.trial import Trial

_LARGEST_SETTING = 8  # Elements in one example. A larger input is data.
_REPEATS = 3


def unrepeatable_output(reference: Reference, trials: Sequence[Trial]) -> str | None:
    """The first output that is not the same when the original runs one of these trials again."""
    for trial in trials:
        reference.reset()
        again = reference.run(trial.first.original_feed, list(trial.first.expected))
        if name := _first_unequal(trial.first.expected, again):
            return name
    return None


def find_pins(reference: Reference, trials: Sequence[Trial]) -> list[Pin]:
    """The fewest input values to hold at 0, or at 1, so that the original repeats itself. Empty if there are none."""
    feeds = [reference.at_own_batch(trial).first.feed for trial in trials[:2]]
    places = _settings(reference, feeds[0])
    for value in (0, 1):
        pins = [Pin(name, index, value) for name, index in places]
        if pins and _repeats(reference, feeds, pins):
            for pin in list(pins):
                fewer = [each for each in pins if each != pin]
                pins = fewer if _repeats(reference, feeds, fewer) else pins
            is_all = len(pins) == len(places) and {name for name, _ in places} == feeds[0].keys()
            return [] if is_all else pins
    return []


def pins_warning(pins: Sequence[Pin], operators: Sequence[str]) -> str:
    return (
        f"The model is random at inference{f' ({listed(operators, limit=3)})' * bool(operators)}. It was checked only "
        f"with {listed(map(str, pins))}, where it repeats exactly, so its random part is unchecked."
    )


def _settings(reference: Reference, feed: Tensors) -> list[tuple[str, int | None]]:
    """The small inputs of real numbers or booleans, each with every index along its last axis if that is fixed."""
    places: list[tuple[str, int | None]] = []
    for name, shape in reference.shapes.shapes.items():
        own = [size for size in shape if size != BATCH]
        fixed = [size for size in own if isinstance(size, int)]
        if feed[name].dtype.kind in "fb" and fixed == own and math.prod(fixed) <= _LARGEST_SETTING:
            is_a_list = bool(shape) and isinstance(shape[-1], int) and shape[-1] > 1
            places += [(name, index) for index in range(fixed[-1])] if is_a_list else [(name, None)]
    return places


def _repeats(reference: Reference, feeds: Sequence[Tensors], pins: Sequence[Pin]) -> bool:
    def run(feed: Tensors) -> Tensors:
        return next(replay(reference.original, [feed], reference.original.signature.output_names))

    try:
        for feed in (Pin.applied(pins, each) for each in feeds):
            first = run(feed)
            if any(array.dtype.kind == "f" and np.isnan(array).any() for array in first.values()):
                return False
            if any(_first_unequal(first, run(feed)) for _ in range(_REPEATS)):
                return False
    except RunOutOfMemory:
        raise
    except RunError:
        return False
    return True


def _first_unequal(one: Tensors, other: Tensors) -> str | None:
    unequal = (name for name, array in one.items() if not np.array_equal(array, other[name], array.dtype.kind in "fc"))
    return next(unequal, None)
