"""Show that rounding is the cause of a difference, by making the same difference with rounding alone."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from modelkiln.conversion.check.difference import Allowance, compare, wrong_places
from modelkiln.conversion.check.perturbation import jittered
from modelkiln.conversion.check.results import CallInTrial
from modelkiln.conversion.check.tolerance import Tolerance
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.runner import Perturbable, Runner
from modelkiln.conversion.core.tensors import Array, Tensors

# A value on a boundary falls on the original's side in nearly half of the runs, so all of these miss it once in 10⁸.
_RUNS = 32
_RUNS_FOR_A_SIGN = 8
_REACH = 4  # Noise accounts for an error of up to this many times the largest move that it makes.
_RARE = 0.01
_MOST = 0.9
_NOISE_CAP = 0.01  # Of the largest value, where only the candidate can be shown to move.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cause:
    """The reason for a difference that is no fault."""

    description: str
    warning: str | None = None  # Set if rounding decides the result, so that the trial does not show it to be right.


_TIE = Cause(
    "rounding decides it, as where scores tie",
    "Where scores tie, the ONNX model may choose a different one than the original.",
)
_AMPLIFIED = Cause("the model amplifies rounding on this input, and noise of that size moves it as far")
_MOSTLY_AMPLIFIED = Cause(
    "the model amplifies rounding on this input, which accounts for most of the wrong values",
    "The model amplifies rounding on some unusual inputs, and there the ONNX model differs from the original.",
)


@dataclass
class _Moves:
    """What noise does to the wrong elements of one output, over several runs."""

    errors: Array
    largest: Array  # For each of them.
    is_reproduced: Array  # Whether it took the original's value in some run.
    changes_shape: bool = False

    @property
    def uncovered(self) -> int:
        """The number of errors that noise has not accounted for."""
        return int((self.errors > _REACH * self.largest).sum())

    @property
    def cover_most_errors(self) -> bool:
        return self.uncovered <= (1 - _MOST) * len(self.errors) and self.errors.max() <= _REACH * self.largest.max()


class Causes:
    """The search for the causes of one candidate's differences."""

    def __init__(self, original: Runner, candidate: Perturbable, tolerance: Tolerance) -> None:
        self._original, self._candidate, self._tolerance = original, candidate, tolerance
        self._place: CallInTrial | None = None
        self._results: list[Tensors] = []

    def of(self, name: str, expected: Array, actual: Array, allowance: Allowance, place: CallInTrial) -> Cause | None:
        """The cause of an output's difference, if that can be shown to be rounding."""
        is_an_edge, is_decided = self._tolerance.is_for_edges, self._candidate.follows_a_decision(name)
        if expected.dtype != actual.dtype or allowance.is_the_callers:
            return None
        try:
            if expected.shape != actual.shape:
                varies = is_decided and any(run.shape != actual.shape for run in self._runs(name, place))
                return _TIE if varies else None
            if self._is_from_fusion(name, actual, place):
                return Cause("node for node it agrees, and fused operators change it no more than rounding does")
            if not (is_decided or is_an_edge):
                return None
            wrong = wrong_places(expected, actual, allowance)
            if not wrong.any():
                return None
            moves = self._moves(name, expected, actual, wrong, allowance, place)
            if is_decided and moves.is_reproduced.all() and wrong.mean() <= _RARE:
                return Cause("a few values lie within rounding of a boundary, and noise of that size flips them back")
            is_covered = not moves.uncovered if is_decided else moves.cover_most_errors
            if is_an_edge and is_covered and self._is_unstable(name, expected, moves, place):
                return _MOSTLY_AMPLIFIED if moves.uncovered else _AMPLIFIED
        except RunError as error:
            _log.info("No cause could be shown: %s", error)
            return None
        return _TIE if is_decided and (not moves.uncovered or moves.changes_shape) else None

    def _runs(self, name: str, place: CallInTrial) -> Iterator[Array]:
        """An output in each run of the noisy twin. A call's runs serve all of its outputs."""
        if place is not self._place:
            self._place, self._results = place, []
        for number in range(_RUNS):
            if number == len(self._results):
                noisy = self._candidate.with_rounding_noise()
                self._results.append(place.rerun(noisy, list(place.call.expected), place.call.feed))
            yield self._results[number][name]

    def _moves(
        self, name: str, expected: Array, actual: Array, wrong: Array, allowance: Allowance, place: CallInTrial
    ) -> _Moves:
        errors = np.nan_to_num(_distance(expected, actual)[wrong], nan=np.inf, posinf=np.inf)
        moves = _Moves(errors, np.zeros(len(errors)), np.zeros(len(errors), bool))
        uncovered: list[int] = []
        for number, run in enumerate(self._runs(name, place)):
            if run.shape == actual.shape:
                distance = np.nan_to_num(_distance(actual, run), nan=0, posinf=0)
                moves.largest = np.maximum(moves.largest, distance[wrong])
                moves.is_reproduced |= ~wrong_places(expected, run, allowance)[wrong]
            moves.changes_shape |= run.shape != actual.shape
            # Each wrong element has the same chance to move in each run, so several need fewer runs to show none.
            has_had_its_chances = number + 1 >= max(_RUNS / len(errors), _RUNS_FOR_A_SIGN)
            uncovered.append(moves.uncovered)
            if has_had_its_chances and uncovered[-1] == len(errors):
                break
            # With so many left and so slow a fall, the other runs will not cover all. One decision could flip them.
            is_hopeless = uncovered[-1] > max(_RUNS, uncovered[number // 2] / 2)
            if has_had_its_chances and is_hopeless and not self._candidate.follows_a_decision(name):
                break
            if moves.is_reproduced.all() and not uncovered[-1]:
                break
        return moves

    def _is_from_fusion(self, name: str, actual: Array, place: CallInTrial) -> bool:
        """Whether the export agrees node for node, and optimising moves it no further than other rounding does."""
        expected = place.call.expected[name]
        errors, is_quantised = _distance(expected, actual), self._tolerance.rounding.quantised_inputs is not None
        if not is_quantised and (expected.dtype.kind != "f" or not errors.max() <= _NOISE_CAP * np.abs(expected).max()):
            return False
        unoptimised = place.rerun(self._candidate.unoptimised(), [name], place.call.feed)[name]
        if not compare(expected, unoptimised, Tolerance().for_tensor(name)).acceptable:
            return False
        runs = islice(self._runs(name, place), _RUNS_FOR_A_SIGN)
        moves = (_distance(actual, run) for run in runs if run.shape == actual.shape)
        return any(errors.max() <= 2 * each.max() and errors.mean() <= 2 * each.mean() for each in moves)

    def _is_unstable(self, name: str, expected: Array, moves: _Moves, place: CallInTrial) -> bool:
        """Whether the original is as sensitive as the candidate. A candidate's own poor formula must not excuse it."""
        feed, error = place.call.original_feed, moves.errors.max()
        if expected.dtype.kind != "f":
            return False
        if not any(array.dtype.kind == "f" for array in feed.values()):
            return bool(error <= _NOISE_CAP * np.abs(expected[np.isfinite(expected)]).max(initial=0))
        runs = (place.rerun(self._original, [name], each)[name] for each in jittered(feed))
        return any(run.shape != expected.shape or (error <= _REACH * _distance(expected, run)).any() for run in runs)


def _distance(one: Array, other: Array) -> Array:
    if one.dtype.kind == "O":
        return np.asarray(one != other, float)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.abs(one.astype(np.result_type(one, np.float64)) - other))
