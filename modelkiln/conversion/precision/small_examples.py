"""Find the outputs in which a few large examples hide that a reduced model loses most of the others."""

from collections.abc import Iterator, Sequence

import numpy as np

from modelkiln.conversion.core.runner import Runner
from modelkiln.conversion.core.state_loop import replay
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.core.trial import Call, Trial, calls_of

_LEAST_EXAMPLES = 16
_LOST = 0.5  # The median error, as a share of the median distance from the median example.


def about_small_examples(runner: Runner, trials: Sequence[Trial], artifact: str) -> Iterator[str]:
    """A warning for each such output. It is no failure, since only the caller knows whether small results matter."""
    calls = calls_of(trials)
    if sum(call.batch or 1 for call in calls) < _LEAST_EXAMPLES:
        return
    names = [name for name, array in calls[0].expected.items() if array.dtype.kind == "f"]
    results = [each for trial in trials for each in replay(runner, trial.feeds, names)] if names else []
    for name in names:
        expected = _as_examples([call.expected[name] for call in calls], calls)
        actual = _as_examples([result[name] for result in results], calls)
        if expected is not None and actual is not None and expected.shape == actual.shape and _lost(expected, actual):
            yield (
                f"{artifact} is within its limits on {name} only because a few samples have far larger results than "
                "the rest. On the median sample, its error is more than half of the result's own variation. If the "
                "small results matter, ask for a higher `precision`."
            )


def _as_examples(arrays: Sequence[Array], calls: Sequence[Call]) -> Array | None:
    """A row for each example, or None unless the output has one of the same size for each."""
    counts = [call.batch or 1 for call in calls]
    if any(count > 1 and array.shape[:1] != (count,) for array, count in zip(arrays, counts, strict=True)):
        return None
    rows = [array.reshape(count, array.size // count) for array, count in zip(arrays, counts, strict=True)]
    return np.concatenate(rows, dtype=np.float64) if len({each.shape[1] for each in rows}) == 1 else None


def _lost(expected: Array, actual: Array) -> bool:
    # A probability is near 0 or 1 on most examples by nature, and is judged by its distance from the other.
    if not expected.size or not np.isfinite(expected).all() or (expected.min() >= 0 and expected.max() <= 1):
        return False
    error = np.median(np.linalg.norm(actual - expected, axis=1))
    variation = np.median(np.linalg.norm(expected - np.median(expected, axis=0), axis=1))
    return bool(0 < _LOST * variation < error)
