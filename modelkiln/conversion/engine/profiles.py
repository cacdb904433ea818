"""Choose an engine's optimisation profiles.

TensorRT builds from an impossible profile with only a warning, so the original is run at each shape first.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import Profile, ShapeRange
from modelkiln.conversion.build.validated_model import ValidatedModel
from modelkiln.conversion.check.reference import Reference
from modelkiln.conversion.check.row_independence import rows_are_independent
from modelkiln.conversion.check.trials.samples import Samples
from modelkiln.conversion.core.errors import RunError, RunOutOfMemory
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.core.tensors import BATCH
from modelkiln.conversion.core.trial import Trial, calls_of
from modelkiln.conversion.engine.profile_trials import Point, ProfileTrials, Sizes
from modelkiln.conversion.engine.shape_inputs import shape_inputs
from modelkiln.conversion.engine.state_profiles import StateProfile
from modelkiln.conversion.engine.usual_sizes import SHAPE_VALUE, UsualSizes, has_an_area

_POINTS = ("min", "opt", "max")
_MOST_DERIVED_VALUES = 2  # A length, or a height and a width. Usual sizes for more would not fit in memory.


class Profiler:
    """A maker of profiles, from the caller's or from usual sizes, with the original's outputs at their shapes."""

    def __init__(self, reference: Reference, result: ValidatedModel, samples: Samples | None) -> None:
        shapes = self._shapes = result.shapes
        self._signature, self._samples = reference.original.signature, samples
        self._declared = InputShapes(shapes.with_batch(shapes.new_batch or BATCH))
        self._inputs = self._declared.shapes
        self._runner, self._seen = result.runner, result.trials
        deciding = shape_inputs(result.file.model)
        self._shape_inputs = {name: uses for name, uses in deciding.items() if name in self._inputs}
        self._state_profile = partial(StateProfile, reference, result, deciding)
        sampled = [trial for trial in result.trials if trial.is_from_samples]
        from_samples = calls_of(sampled) if shapes.is_a_stream else [trial.first for trial in sampled]
        fullest_first = sorted(from_samples, key=lambda call: -(call.batch or 1))
        self._trials = ProfileTrials(
            reference, result.candidate.usages, fullest_first, result.validation.longest_sequence or 1
        )
        self.decisions: list[str] = []
        self.warnings: list[str] = []

    def plan(self, asked: Sequence[Profile]) -> list[tuple[Profile, list[Trial]]]:
        """Each profile with its trials, if the model can be run: at min, opt and max, then further ones at opt."""
        names, planned = self._shapes.with_state_as_inputs().shapes, []
        for ranges in asked or [{}]:
            state = self._state_profile({match_name(name, names, "input"): span for name, span in ranges.items()})
            profile, trials = self._plan(given := state.of_the_other_inputs)
            unasked = [name for name in profile if name not in given and name != self._shapes.history_mask]
            if derived := [self._describe(name, profile[name]) for name in unasked]:
                self.decisions.append(f"The engine takes {listed(derived)}. `tensorrt.profiles` chooses other ranges.")
            planned.append(state.added_to(profile, trials))
            self.decisions += state.decisions
        return planned

    def _describe(self, name: str, span: ShapeRange) -> str:
        what = f"{name}, whose values decide a shape," if name in self._shape_inputs else name
        return f"{what} from {span.min} to {span.max}, best at {span.opt}"

    def _plan(self, given: Profile) -> tuple[Profile, list[Trial]]:
        contents = {name: span for name, span in given.items() if self._gives_values(name, span)}
        spans = {name: span for name, span in given.items() if name not in contents}
        for name, span in spans.items():
            self._check_fits(name, span)
        usual, lacking = self._usual_sizes(given), self._lacks_values(given)
        points: dict[str, Point] = {}
        trials: dict[str, Trial | None] = {}
        for name in ("opt", "min", "max"):
            pinned = Point(name, _at(spans, name), self._sampled_values(name) | _at(contents, name))
            candidates = self._candidates(pinned, usual, points.get("opt"))
            points[name], trials[name] = self._first_that_runs(candidates, has_to_ask=lacking)
        low, best, high = (points[name] for name in _POINTS)
        free = [name for name, shape in self._inputs.items() if any(isinstance(size, str) for size in shape)]
        profile = {name: ShapeRange(min=low.sizes[name], opt=best.sizes[name], max=high.sizes[name]) for name in free}
        # A profile cannot hold a negative value, so the build takes such an input's range from the trials.
        for name in (name for name, least in low.contents.items() if min(least) >= 0):
            profile[name] = ShapeRange(min=low.contents[name], opt=best.contents[name], max=high.contents[name])
        further = self._trials.further(best) if self._runner else ()
        return profile, [*(trial for name in _POINTS if (trial := trials[name])), *further]

    def _gives_values(self, name: str, span: ShapeRange) -> bool:
        """Whether a range is of an input's values and not of its shape, as for integers that decide a shape."""
        shape, dtype = self._inputs[name], next(spec.dtype for spec in self._signature.inputs if spec.name == name)
        is_its_shape = span.min == span.max == shape and name not in self._shape_inputs
        return dtype.startswith("int") and (shape or [1]) == [len(span.min)] and not is_its_shape

    def _check_fits(self, name: str, span: ShapeRange) -> None:
        shape = self._inputs[name]
        sizes = zip(shape, span.min, span.max, strict=False)
        if len(shape) != len(span.min) or any(
            not low or (isinstance(own, int) and not low == high == own) for own, low, high in sizes
        ):
            message = f"{name} has the shape {shape}, so its profile cannot go from {span.min} to {span.max}."
            hint = "Keep fixed dimensions at their size, and dynamic ones at 1 or more. `inputs` can make one dynamic."
            raise ModelkilnError("invalid_options", message, hint)

    def _value_count(self, name: str) -> int:
        return math.prod(map(int, self._inputs[name]))

    def _lacks_values(self, given: Profile) -> list[str]:
        """The shape inputs that the caller gave no range. Raises if none can be derived for one of them."""
        lacking = [name for name in self._shape_inputs if name not in given]
        for name in () if self._samples else lacking:
            # Repeats multiply a size, so usual sizes would be far too many of them.
            if not self._runner or self._value_count(name) > _MOST_DERIVED_VALUES or "Tile" in self._shape_inputs[name]:
                raise _needs_values(lacking, "the request does not give it.")
        return lacking

    def _sampled_values(self, point: str) -> Sizes:
        """The least, the first or the greatest values that the samples have for each shape input."""
        found: Sizes = {}
        for name in self._shape_inputs if self._samples else ():
            assert self._samples
            rows = np.reshape(self._samples.arrays[name], (-1, self._value_count(name)))
            found[name] = {"min": rows.min(0), "opt": rows[0], "max": rows.max(0)}[point].tolist()
        return found

    def _usual_sizes(self, given: Profile) -> UsualSizes:
        batches, is_area = {BATCH}, has_an_area(self._inputs)
        for name in (name for name in self._inputs if name not in given and self._may_be_one_picture(name)):
            first = str(self._inputs[name][0])
            sharing = [other for other, shape in self._inputs.items() if shape[:1] == [first]]
            runner = None if self._shapes.state else self._runner
            if runner and rows_are_independent(runner, calls_of(self._seen), sharing):
                batches, reading = batches | {first}, "a batch of series, since its rows are computed independently"
            else:
                batches, is_area = batches - {first}, True
                reading = "one picture, since its rows were not shown to be independent"
            self.decisions.append(f"For the engine's profile, {name} is taken for {reading}.")
        seen = [self._declared.axis_sizes(trial.first.input_sizes) for trial in self._seen]
        own = seen[0] if self._seen and self._seen[0].is_from_samples else self._shapes.saved_sizes
        if mask := self._shapes.history_mask:  # Most of a decoder's calls bring one token.
            own = {str(self._inputs[mask][-1]): 1}
        return UsualSizes(self._inputs, batches, is_area, own, seen)

    def _may_be_one_picture(self, name: str) -> bool:
        """Whether the input is [?, ?, 3], and nobody has called either axis the batch."""
        shape, shapes = self._inputs[name], self._shapes
        is_declared = BATCH in shape and (shapes.batch_symbol == BATCH or shapes.own_batch or shape[0] != BATCH)
        return len(shape) == 3 and shape[2] == 3 and all(isinstance(at, str) for at in shape[:2]) and not is_declared

    def _candidates(self, pinned: Point, usual: UsualSizes, best: Point | None) -> Iterator[Point]:
        """Points that have what is pinned, and that lie on their own side of opt."""
        known, derived = self._declared.axis_sizes(pinned.sizes), self._shape_inputs.keys() - pinned.contents.keys()
        bound, limit = self._declared.axis_sizes(best.sizes if best else {}), min if pinned.name == "min" else max
        if best and derived:
            bound[SHAPE_VALUE] = best.contents[min(derived)][0]
        for guess in (*usual.guesses(pinned.name), *([bound] if best else [])):
            symbols = {symbol: limit(size, bound.get(symbol, size)) for symbol, size in guess.items()} | known
            contents = {name: [symbols[SHAPE_VALUE]] * self._value_count(name) for name in derived}
            yield Point(pinned.name, self._declared.at(symbols) | pinned.sizes, contents | pinned.contents)

    def _first_that_runs(self, candidates: Iterator[Point], has_to_ask: list[str]) -> tuple[Point, Trial | None]:
        """The first point at which both models run; or, if only the original runs at any, the first of those."""
        refusal, tried = "", []
        only_the_original: tuple[Point, Trial] | None = None
        for point in candidates:
            if not self._runner:
                return point, None
            if point in tried:
                continue
            tried.append(point)
            trial = None
            try:
                trial = self._trials.first(point)
                self._runner.reset()
                self._runner.run(trial.first.feed, list(trial.first.expected))
            except RunOutOfMemory:
                raise
            except RunError as error:
                refusal = refusal or str(error)
                if trial and any(array.size for array in trial.first.expected.values()):
                    only_the_original = only_the_original or (point, trial)
                continue
            if only_the_original:
                self.warnings.append(
                    f"The original runs at {_shapes_of(only_the_original[0])}, but the ONNX model does not. "
                    f"The profile's {point.name} is {_shapes_of(point)} instead."
                )
            return point, trial
        if only_the_original:
            return only_the_original  # The comparison fails on it.
        said = f"does not run at the profile's {tried[0].name}, {_shapes_of(tried[0])}: {refusal}"
        if has_to_ask:
            raise _needs_values(has_to_ask, f"the model {said}")
        hint = "Set `tensorrt.profiles` to shapes that the model accepts."
        raise ModelkilnError("invalid_options", f"The model {said}", hint)


def _at(profile: Profile, point: str) -> Sizes:
    return {name: getattr(span, point) for name, span in profile.items()}


def _shapes_of(point: Point) -> str:
    return listed(f"{name} {shape}" for name, shape in (point.sizes | point.contents).items())


def _needs_values(names: list[str], why: str) -> ModelkilnError:
    message = f"The values of {listed(names)} decide a shape, so an engine needs their range, and {why}"
    hint = "Give the least, the usual and the greatest values as `min`, `opt` and `max` in `tensorrt.profiles`."
    return ModelkilnError("needs_options", message, f"{hint} Or send `samples` that span that range.", inputs=names)
