"""Make a stream's further trials: one that is long enough for all of its state, and one with calls of mixed sizes."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from modelkiln.conversion.check.reference import Reference
from modelkiln.conversion.check.trials.graph_constants import GraphConstants
from modelkiln.conversion.core.errors import RunError, RunOutOfMemory
from modelkiln.conversion.core.state_loop import StateLoop, replay
from modelkiln.conversion.core.tensors import Array, Tensors
from modelkiln.conversion.core.trial import Trial

_LEAST_CALLS = 32
_MOST_CALLS = 2048
_MOST_BYTES = 2**28  # Of the inputs and outputs of all calls, which are stored.
_COUNTER_BYTES = 4  # Narrower integers are quantised values.
_NO_LIMIT = 1e9  # Exporters write this, or more, for the open end of a slice.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LongSequence:
    """The long trial, with the number of calls that the model's state asks for."""

    trial: Trial
    needed: int

    def warnings(self) -> list[str]:
        if (made := len(self.trial.calls)) >= self.needed:
            return []
        return [
            f"The check made {made} calls in a row, and the model's state may go on changing its behaviour until call "
            f"{self.needed} or later. What it does after call {made} is unchecked."
        ]


def long_sequence(
    reference: Reference, loop: StateLoop, trial: Trial, limits: Mapping[str, GraphConstants], seconds: float
) -> LongSequence:
    """A sequence of `trial`'s own calls in random order. `loop` runs the candidate, which shows how long to make it."""
    size = sum(array.nbytes for array in (*trial.first.feed.values(), *trial.first.expected.values()))
    most = max(
        min(_MOST_CALLS, _MOST_BYTES // max(size, 1), _calls_within(reference, trial, seconds)), len(trial.calls)
    )
    order = np.random.default_rng(0).integers(len(trial.calls), size=most)
    streams = [[trial.calls[(at + shift) % len(trial.calls)].feed for at in order] for shift in (0, 1)]
    try:
        filled, counted = _calls_needed(loop, streams, limits)
    except RunOutOfMemory:
        raise
    except RunError as error:  # The comparison reports that, if the original goes further.
        _log.info("The candidate cannot show how long its memory is: %s", error)
        filled, counted = most, []
    length = max(_LEAST_CALLS, 2 * filled, *(2 * calls for calls in counted if calls <= most))
    feeds = [reference.padded(trial.calls[at].original_feed) for at in order[:length]]
    long = reference.record_calls(f"a long sequence of {trial.description}", trial.first.batch or 1, feeds)
    # An original that refuses a later call has no behaviour beyond it.
    return LongSequence(long, max([filled, *counted]) if len(long.calls) == len(feeds) else 0)


def mixed_sizes(reference: Reference, trials: Sequence[Trial]) -> list[Trial]:
    """A trial whose calls differ in their free sizes, as the last chunk of a recording does. Empty if none is free."""
    shapes, batch = reference.shapes, trials[0].first.batch or 1
    if not shapes.other_axes:
        return []
    calls = [
        trial.calls[at % len(trial.calls)] for at in (0, 1) for trial in trials if (trial.first.batch or 1) >= batch
    ]
    feeds = [shapes.take(reference.padded(call.original_feed), range(reference.rows_needed(batch))) for call in calls]
    return [reference.record_calls("calls of different sizes", batch, feeds)]


def _calls_within(reference: Reference, trial: Trial, seconds: float) -> int:
    start, feeds = time.perf_counter(), trial.original_feeds[:2]
    list(replay(reference, feeds, list(trial.first.expected)))
    return math.floor(seconds * len(feeds) / (time.perf_counter() - start))


def _calls_needed(
    loop: StateLoop, streams: Sequence[Sequence[Tensors]], limits: Mapping[str, GraphConstants]
) -> tuple[int, list[int]]:
    """The calls until inputs have reached all of the state that they ever will, and until a counter meets each limit.

    An element is reached once it differs between two streams of other inputs. That takes as long as a delay line is.
    """
    reached: Tensors = {}
    latest, first_two = 0, list[Tensors]()
    for number, (one, other) in enumerate(zip(*(_states(loop, feeds) for feeds in streams), strict=True), 1):
        first_two = [*first_two, one][:2]
        for name, array in one.items():
            if array.shape == other[name].shape == first_two[0][name].shape:
                now = (array != other[name]) | reached.get(name, False)
                latest = number if np.sum(now) > np.sum(reached.get(name, 0)) else latest
                reached[name] = now
        if number >= max(2 * latest, _LEAST_CALLS):
            break
    counted = [
        calls + 2
        for name, constants in limits.items()
        for calls in _calls_to_limits(first_two[0][name], first_two[-1][name], reached.get(name), constants)
    ]
    return latest + 2, counted


def _calls_to_limits(first: Array, second: Array, reached: Array | None, constants: GraphConstants) -> Iterator[int]:
    """The calls after which a piece of state, with these values after the first two, meets each of its constants."""
    possible: list[float] = [*constants.size_limits]
    if reached is not None and first.shape == second.shape and first.dtype.kind in "iuf" and first.size:
        is_a_count = ~reached | (first.dtype.kind in "iu" and first.dtype.itemsize >= _COUNTER_BYTES)
        possible += [*constants.divisors, *constants.compared] * bool(np.any(is_a_count))
        steps = np.nan_to_num(np.where(reached, 0, second.astype(np.float64) - first), posinf=0, neginf=0)
        if step := float(steps.flat[np.abs(steps).argmax()]):  # It counts calls, so these limits are certain.
            start = float(first.flat[np.abs(steps).argmax()])
            limits = (limit for limit in constants.compared if abs(limit) < _NO_LIMIT)
            yield from (math.ceil((limit - start) / step) + 1 for limit in limits)
            yield from (math.ceil(divisor / abs(step)) for divisor in constants.divisors)
    yield from (math.ceil(abs(limit)) for limit in possible if 2 * abs(limit) < _MOST_CALLS)


def _states(loop: StateLoop, feeds: Sequence[Tensors]) -> Iterator[Tensors]:
    """The state after each call. It is passed in with the feed, so that two streams can take turns on one loop."""
    loop.reset()
    state = loop.graph_feed(feeds[0])
    for feed in feeds:
        loop.run(state | feed, [])
        yield (state := loop.carried or {})
