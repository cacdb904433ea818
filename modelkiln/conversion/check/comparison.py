"""The one check. The exported model, a reduced model and an engine all go through it, and it knows none of them."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from modelkiln.conversion.check.agreement import agreement_of
from modelkiln.conversion.check.causes import Causes
from modelkiln.conversion.check.difference import Difference, compare
from modelkiln.conversion.check.perturbation import in_the_last_bit, largest_change, noise_between, with_other_rounding
from modelkiln.conversion.check.results import CallInTrial, Comparison, Mismatch, TensorResult, Tie
from modelkiln.conversion.check.tolerance import Tolerance
from modelkiln.conversion.check.weakness import weakness
from modelkiln.conversion.core.errors import RunError, RunOutOfMemory
from modelkiln.conversion.core.runner import Inspectable, Intermediate, Perturbable, Runner
from modelkiln.conversion.core.state_loop import replay
from modelkiln.conversion.core.tensors import Array, Tensors
from modelkiln.conversion.core.trial import Trial, calls_of


def check(original: Runner | None, candidate: Runner, trials: Sequence[Trial], tolerance: Tolerance) -> Comparison:
    """Compare a candidate with the original's outputs in `trials`. It changes neither.

    The trials are enough for a verdict. With the `original` too, a difference may be explained by its own rounding
    noise or by a tie, and a weak output is backed by the tensors upstream of it.
    """
    return _Check(original, candidate, trials, tolerance).run()


class _Check:
    def __init__(
        self, original: Runner | None, candidate: Runner, trials: Sequence[Trial], tolerance: Tolerance
    ) -> None:
        self._original, self._candidate, self._trials, self._tolerance = original, candidate, trials, tolerance
        self._expected = {name: [call.expected[name] for call in calls_of(trials)] for name in trials[0].first.expected}
        self._allowances = {name: tolerance.for_tensor(name, arrays) for name, arrays in self._expected.items()}
        self._result = Comparison()
        self._causes = (
            Causes(original, candidate, tolerance) if original and isinstance(candidate, Perturbable) else None
        )
        self._unexcused: dict[str, TensorResult] = {}  # For each output, its first tie as the difference that it is.
        self._moved_trial: Trial | None = None
        self._moved_runs: dict[str, list[list[Tensors]]] = {}  # For that trial: by tensor, run and call.

    def run(self) -> Comparison:
        for_single_calls = self._allowances
        for trial in self._trials:
            self._allowances = {
                name: allowance.within_a_sequence([call.expected[name] for call in trial.calls])
                for name, allowance in for_single_calls.items()
            }
            self._candidate.reset()
            for position in range(len(trial.calls)):
                if not self._compare_outputs(CallInTrial(trial, position)):
                    break
        self._allowances = for_single_calls
        if self._tolerance.is_for_edges:
            return self._result
        for name, arrays in self._expected.items():
            if sum(tie.tensor == name for tie in self._result.ties) == len(arrays):  # Then nothing shows it right.
                self._result.output_results.append(self._unexcused[name])
        if not self._result.mismatch:
            for name in self._expected:
                self._back_with_upstream(name)
        return self._result

    def _compare_outputs(self, place: CallInTrial) -> bool:
        """Compare one call. Returns whether to go on: behind a fault the state is spoilt, and causes are costly."""
        expected = place.call.expected
        try:
            actual = self._candidate.run(place.call.feed, list(expected))
        except RunOutOfMemory:
            raise  # That is no evidence that the model is wrong.
        except RunError as error:
            self._result.run_failure = self._result.run_failure or Mismatch(None, f"does not run: {error}", place)
            return False
        for name in expected:
            ours = _where_defined(expected[name], actual[name]) if self._tolerance.is_for_edges else actual[name]
            difference = compare(expected[name], ours, self._allowances[name])
            if not difference.acceptable:
                difference = self._excused(name, ours, difference, place)
            agreement = agreement_of(expected[name], ours) if self._tolerance.loss else None
            self._result.output_results.append(TensorResult(name, difference, place, agreement))
        latest = self._result.output_results[-len(expected) :]
        return self._original is None or all(result.difference.acceptable for result in latest)

    def _excused(self, name: str, actual: Array, difference: Difference, place: CallInTrial) -> Difference:
        """An output's difference, which is acceptable if its cause can be shown. The cause is then recorded."""
        expected, explained = place.call.expected[name], self._result.explained
        with_noise = self._compare(name, expected, actual, place, {})
        if with_noise.acceptable:
            explained.setdefault((name, "the original moves as far when its inputs are rounded differently"), place)
            return with_noise
        if with_ties := self._allowing_ties(name, actual, place):
            explained.setdefault(
                (name, "the scores agree, and the original decides the same when fed the same scores"), place
            )
            return with_ties
        if not self._causes or self._result.mismatch:  # The search is costly, and cannot save a model that has failed.
            return with_noise
        cause = self._causes.of(name, expected, actual, self._allowances[name], place)
        if cause is None:
            return with_noise
        if cause.warning:
            description = f"{difference.description}, since {cause.description}"
            self._result.ties.append(Tie(name, description, place, cause.warning))
            self._unexcused.setdefault(name, TensorResult(name, difference, place))
        else:
            explained.setdefault((name, cause.description), place)
        return replace(difference, tolerance_used=1, is_cumulative=False)

    def _compare(self, name: str, expected: Array, actual: Array, place: CallInTrial, forced: Tensors) -> Difference:
        """Compare one tensor. If it fails, allow for how far the original itself moves under rounding."""
        allowance = self._allowances.get(name) or self._tolerance.for_tensor(name)
        difference = compare(expected, actual, allowance)
        if difference.acceptable or math.isinf(difference.tolerance_used) or self._original is None:
            return difference
        try:
            if forced:
                nudged = place.rerun(self._original, [name], in_the_last_bit(place.call.original_feed) | forced)[name]
            elif self._tolerance.rounding.quantised_inputs is not None and (name in self._expected or allowance.step):
                moved = self._moved(name, place, self._tolerance.rounding.quantised_inputs)
                return compare(expected, actual, replace(allowance, rounding=largest_change(expected, moved)))
            else:
                (nudged,) = self._moved(name, place, None)
        except RunError:
            return difference
        return compare(expected, actual, replace(allowance, noise=noise_between(expected, nudged)))

    def _moved(self, name: str, place: CallInTrial, quantised_inputs: Collection[str] | None) -> list[Array]:
        """The original's tensor at a call when all of the trial's inputs round otherwise, since state adds that up."""
        assert self._original
        if place.trial is not self._moved_trial:
            self._moved_trial, self._moved_runs = place.trial, {}
        if name not in self._moved_runs:
            by_call = [
                [in_the_last_bit(feed)] if quantised_inputs is None else with_other_rounding(feed, quantised_inputs)
                for feed in place.trial.original_feeds
            ]
            runs = zip(*by_call, strict=True)
            self._moved_runs[name] = [list(replay(self._original, feeds, [name])) for feeds in runs]
        return [run[place.position][name] for run in self._moved_runs[name]]

    def _upstream_of(self, output: str) -> Sequence[Intermediate]:
        return self._original.upstream_of(output) if isinstance(self._original, Inspectable) else ()

    def _fetch(self, names: Sequence[str], place: CallInTrial, forced: Tensors) -> Tensors:
        """The original's tensors at a call, with some of its intermediate ones forced to other values."""
        assert self._original
        return place.rerun(self._original, names, place.call.original_feed | forced)

    def _allowing_ties(self, name: str, actual: Array, place: CallInTrial) -> Difference | None:
        """The difference once ties are excused: the scores agree, and given ours the original decides as we did."""
        upstream, forced = self._upstream_of(name), Tensors()
        if not upstream:
            return None
        try:
            ours = place.rerun(self._candidate, [tensor.name for tensor in upstream], place.call.feed)
            for score in (tensor.name for tensor in upstream if tensor.is_decisive or _is_huge(ours[tensor.name])):
                theirs = self._fetch([score], place, forced)[score]
                if not self._compare(score, theirs, ours[score], place, forced).acceptable:
                    return None
                forced[score] = ours[score]
            if not forced:
                return None
            difference = self._compare(name, self._fetch([name], place, forced)[name], actual, place, forced)
        except RunError:
            return None
        return difference if difference.acceptable else None

    def _back_with_upstream(self, output: str) -> None:
        """Compare the tensors upstream of an output whose agreement shows little, such as a class or a constant."""
        arrays, upstream = self._expected[output], self._upstream_of(output)
        weak = weakness(arrays, self._allowances[output].floor)
        is_a_decision = arrays[0].dtype.kind in "biuO" or any(tensor.is_decisive for tensor in upstream)
        if not (weak or is_a_decision):
            return
        is_backed = bool(upstream) and self._compare_intermediates(upstream)
        if weak and not is_backed:
            self._result.weak_outputs[output] = weak

    def _compare_intermediates(self, tensors: Sequence[Intermediate]) -> bool:
        """Compare these tensors on every call. Returns whether any was compared and is not weak itself."""
        names, seen = [tensor.name for tensor in tensors], defaultdict[str, list[Array]](list)
        decided = [trial for trial in self._trials if all(tie.place.trial is not trial for tie in self._result.ties)]
        try:
            for place, ours, theirs in self._on_both_sides(decided, names):
                forced: Tensors = {}
                for name, tensor in zip(names, tensors, strict=True):
                    difference = self._compare(name, theirs[name], ours[name], place, {})
                    if not difference.acceptable and forced:  # An earlier tie may have fallen the other way.
                        expected = self._fetch([name], place, forced)[name]
                        difference = self._compare(name, expected, ours[name], place, forced)
                    self._result.intermediate_results.append(TensorResult(name, difference, place))
                    seen[name].append(theirs[name])
                    forced |= {name: ours[name]} if tensor.is_decisive else {}
                if not all(result.difference.acceptable for result in self._result.intermediate_results[-len(names) :]):
                    break
        except RunError:
            return False
        return any(not weakness(arrays) for arrays in seen.values())

    def _on_both_sides(self, trials: list[Trial], names: list[str]) -> Iterator[tuple[CallInTrial, Tensors, Tensors]]:
        """Each call with our tensors and the original's. A trial runs whole, since a rerun would disturb its state."""
        assert self._original
        for trial in trials:
            ours = list(replay(self._candidate, trial.feeds, names))
            theirs = list(replay(self._original, trial.original_feeds, names))
            yield from ((CallInTrial(trial, at), ours[at], theirs[at]) for at in range(len(trial.calls)))


def _where_defined(expected: Array, actual: Array) -> Array:
    """The candidate's result, but for the places where the original has NaN or infinity and so has no answer."""
    if expected.dtype.kind != "f" or (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return actual
    return np.where(np.isfinite(expected), actual, expected)


def _is_huge(scores: Array) -> bool:
    """Whether float32 cannot tell these from their neighbours at a distance of 1, so that a softmax is an argmax."""
    return bool(scores.size and np.median(np.abs(scores)) > 2**24)
