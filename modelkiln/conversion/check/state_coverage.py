"""Show that the trials depend on each piece of state, by running them without feeding that piece back."""

from collections.abc import Iterator, Sequence
from functools import cache

from modelkiln.contract.errors import listed
from modelkiln.conversion.check.difference import compare
from modelkiln.conversion.check.tolerance import Tolerance
from modelkiln.conversion.core.errors import RunError, RunOutOfMemory
from modelkiln.conversion.core.state import State
from modelkiln.conversion.core.state_loop import StateLoop, replay
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.core.trial import Trial


def coverage_warnings(
    loop: StateLoop, state: Sequence[State], trials: Sequence[Trial], inner: Sequence[str], tolerance: Tolerance
) -> list[str]:
    """A warning of the pieces in which a fault could have passed. `inner` has the intermediates that were compared."""
    names = list(dict.fromkeys([*trials[0].first.expected, *inner]))

    @cache
    def with_updates(number: int) -> list[Tensors]:
        return list(replay(loop, trials[number].feeds, names))

    def shows(piece: State) -> bool:
        try:
            return any(
                not compare(right[name], wrong[name], tolerance.for_tensor(name)).acceptable
                for number, trial in enumerate(trials)
                for right, wrong in zip(with_updates(number), _without_updates(loop, piece, trial, names), strict=True)
                for name in names
            )
        except RunOutOfMemory:
            raise
        except RunError:
            return True

    if not (hidden := [piece.input for piece in state if not shows(piece)]):
        return []
    return [
        f"The check of {listed(hidden)} is weak: on every input tried, the outputs were the same when this state "
        "was not fed back. Send `samples` of real, consecutive calls."
    ]


def _without_updates(loop: StateLoop, piece: State, trial: Trial, names: list[str]) -> Iterator[Tensors]:
    loop.reset()
    first = {piece.input: loop.graph_feed(trial.first.feed)[piece.input]}
    return (loop.run(feed | first, names) for feed in trial.feeds)
