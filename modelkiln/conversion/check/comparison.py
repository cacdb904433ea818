"""Compare a candidate with the original on a set of trials."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from modelkiln.contract.options import ValidationOptions
from modelkiln.contract.report import OutputCheck
from modelkiln.conversion.build.candidate import Candidate, Finished
from modelkiln.conversion.check.approximation import APPROXIMATION_ERROR, approximated_outputs
from modelkiln.conversion.check.difference import Difference, Tolerance, compare, noise_between
from modelkiln.conversion.check.perturbation import in_the_last_bit, with_other_rounding
from modelkiln.conversion.check.reference import Reference, Trial
from modelkiln.conversion.check.weakness import weakness
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.sources.interface import (
    Array,
    Intermediate,
    RunError,
    RunOutOfMemory,
    Tensors,
    Traits,
    probe_name,
)

# Float32 cannot tell such numbers from their neighbours at a distance of 1, so a softmax of them is an argmax.
_SQUASHING_DECIDES_FROM = 2**24


@dataclass(frozen=True)
class Mismatch:
    tensor: str
    description: str
    trial: Trial


@dataclass
class Comparison:
    outputs: list[OutputCheck] = field(default_factory=list)
    inner_tensors: list[OutputCheck] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    mismatch: Mismatch | None = None


class Comparer:
    def __init__(
        self,
        runner: OnnxRunner,
        candidate: Candidate,
        finished: Finished,
        reference: Reference,
        traits: Traits,
        options: ValidationOptions,
        seconds: float,
    ) -> None:
        self._runner, self._candidate, self._seconds = runner, candidate, seconds
        self._reference, self._traits = reference, traits
        self._tolerance = Tolerance(options, traits.resolution)
        self._approximated = approximated_outputs(finished.model)
        self._outputs: dict[str, list[Difference]] = defaultdict(list)
        self._inner: dict[str, list[Difference]] = defaultdict(list)
        self._result = Comparison()

    @cached_property
    def _prober(self) -> OnnxRunner:
        return OnnxRunner(self._candidate.with_probes, self._seconds)

    def run(self, trials: list[Trial]) -> Comparison:
        for trial in trials:
            self._compare_outputs(trial)
        if not self._result.mismatch:
            for name in trials[0].expected:
                self._look_beneath(name, trials)
        self._result.outputs, self._result.inner_tensors = _checks(self._outputs), _checks(self._inner)
        return self._result

    def _compare_outputs(self, trial: Trial) -> None:
        try:
            actual = self._runner.run(trial.feed, list(trial.expected))
        except RunOutOfMemory:
            raise  # No evidence that the model is wrong.
        except RunError as error:
            self._result.mismatch = self._result.mismatch or Mismatch("The ONNX model", f"fails: {error}", trial)
            return
        for name, expected in trial.expected.items():
            difference = self._fairly(name, expected, actual[name], trial, {})
            if not difference.acceptable:
                difference = self._allowing_ties(name, actual[name], trial) or difference
            self._record(self._outputs, name, difference, trial)

    def _record(self, into: dict[str, list[Difference]], name: str, difference: Difference, trial: Trial) -> None:
        into[name].append(difference)
        if not difference.acceptable and not self._result.mismatch:
            self._result.mismatch = Mismatch(name, difference.description, trial)

    def _fairly(self, name: str, expected: Array, actual: Array, trial: Trial, forced: Tensors) -> Difference:
        """If the plain tolerance fails, allow for what a last-bit change of input does to the original itself."""
        tolerance = replace(
            self._tolerance,
            step=self._traits.output_steps.get(name, 0),
            floor=APPROXIMATION_ERROR if name in self._approximated else 0,
        )
        difference = compare(expected, actual, tolerance)
        if difference.acceptable or math.isinf(difference.tolerance_used):
            return difference
        is_plain_output = name in trial.expected and not forced
        if is_plain_output and self._traits.quantised_inputs is not None:
            return compare(expected, actual, replace(tolerance, rounding=self._rounding(name, trial)))
        nudged = in_the_last_bit(trial.whole_feed)
        try:
            again = (
                self._reference.again(trial, nudged)
                if is_plain_output
                else self._reference.inner(trial, nudged, [name], forced)
            )
        except RunError:
            return difference
        return compare(expected, actual, replace(tolerance, noise=noise_between(expected, again[name])))

    def _rounding(self, name: str, trial: Trial) -> float:
        feeds = with_other_rounding(trial.whole_feed, self._traits.quantised_inputs or set())
        expected = trial.expected[name].astype(np.float64)
        results = (self._reference.again(trial, feed)[name] for feed in feeds)
        return max(
            (float(np.abs(again - expected).max()) for again in results if again.shape == expected.shape), default=0
        )

    def _allowing_ties(self, name: str, actual: Array, trial: Trial) -> Difference | None:
        """A tie is no fault: the scores agree, and given our scores the original decides as we did."""
        beneath = self._traits.beneath.get(name, [])
        if not beneath:
            return None
        forced: Tensors = {}
        try:
            ours = self._prober.run(trial.feed, [probe_name(tensor.name) for tensor in beneath])
            scores = [tensor.name for tensor in beneath if tensor.decides or _is_huge(ours[probe_name(tensor.name)])]
            if not scores:
                return None
            for score in scores:
                theirs = self._reference.inner(trial, trial.whole_feed, [score], forced)[score]
                if not self._fairly(score, theirs, ours[probe_name(score)], trial, forced).acceptable:
                    return None
                forced[score] = ours[probe_name(score)]
            decided = self._reference.inner(trial, trial.whole_feed, [name], forced)[name]
        except RunError:
            return None
        difference = self._fairly(name, decided, actual, trial, forced)
        return difference if difference.acceptable else None

    def _look_beneath(self, output: str, trials: list[Trial]) -> None:
        arrays = [trial.expected[output] for trial in trials]
        weak = weakness(arrays)
        beneath = self._traits.beneath.get(output, [])
        is_a_decision = arrays[0].dtype.kind in "biuO" or any(tensor.decides for tensor in beneath)
        if not weak and not is_a_decision:
            return
        if not self._compare_inner(beneath, trials) and weak:
            self._result.warnings.append(
                f"The check of {output} is weak: it was {weak} on every input tried, and no tensor beneath it "
                "showed more. Send `samples` of real inputs."
            )

    def _compare_inner(self, tensors: list[Intermediate], trials: list[Trial]) -> bool:
        """Whether any of them was compared and is not weak itself."""
        seen: dict[str, list[Array]] = defaultdict(list)
        for trial in trials if tensors else []:
            forced: Tensors = {}
            try:
                ours = self._prober.run(trial.feed, [probe_name(tensor.name) for tensor in tensors])
                theirs = self._reference.inner(trial, trial.whole_feed, [tensor.name for tensor in tensors], {})
                for tensor in tensors:
                    name, actual = tensor.name, ours[probe_name(tensor.name)]
                    difference = self._fairly(name, theirs[name], actual, trial, {})
                    if not difference.acceptable and forced:  # An earlier tie may have fallen the other way.
                        expected = self._reference.inner(trial, trial.whole_feed, [name], forced)[name]
                        difference = self._fairly(name, expected, actual, trial, forced)
                    self._record(self._inner, name, difference, trial)
                    seen[name].append(theirs[name])
                    forced |= {name: actual} if tensor.decides else {}
            except RunError:
                return False
        return any(not weakness(arrays) for arrays in seen.values())


def _is_huge(scores: Array) -> bool:
    return bool(scores.size and np.median(np.abs(scores)) > _SQUASHING_DECIDES_FROM)


def _checks(differences: dict[str, list[Difference]]) -> list[OutputCheck]:
    def finite(number: float) -> float | None:
        return number if math.isfinite(number) else None

    return [
        OutputCheck(
            name=name,
            max_abs_error=finite(max(entry.max_abs_error for entry in entries)),
            tolerance_used=finite(max(entry.tolerance_used for entry in entries)),
            passed=all(entry.acceptable for entry in entries),
        )
        for name, entries in differences.items()
    ]
