"""Choose an engine's optimisation profiles, and run the original at their shapes.

TensorRT builds from an impossible profile with only a warning, so each shape is run here first.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import Profile, ShapeRange
from modelkiln.conversion.attempts import Result
from modelkiln.conversion.names import match_name
from modelkiln.conversion.rewrite.shapes import BATCH
from modelkiln.conversion.runtime import OnnxRunner
from modelkiln.conversion.sources.interface import Array, RunError, RunOutOfMemory, Source, Tensors
from modelkiln.conversion.validate import values
from modelkiln.conversion.validate.reference import FROM_SAMPLES, Reference, Trial

_POINTS = ("min", "opt", "max")
_BATCHES = {"min": 1, "opt": 4, "max": 8}
# The first that the model takes is used.
_SIDES = {"min": (32, 64, 128), "opt": (224, 256, 128), "max": (512, 256)}
_LENGTHS = {"min": (1, 8), "opt": (128, 64, 32), "max": (512, 256, 128, 64)}
_STYLES = (values.UNIT, values.PADDED_POSITIVE, *values.CAUTIOUS)

Sizes = dict[str, list[int]]


class Profiler:
    def __init__(self, source: Source, result: Result, seconds: float) -> None:
        verdict, self._source, self._shapes = result.verdict, source, result.shapes
        self._inputs = result.shapes.with_batch(result.shapes.new_batch or BATCH)
        self._reference = Reference(source, result.shapes, verdict.candidate.layouts)
        self._usages, self._seen = verdict.candidate.usages(), verdict.trials
        self._runner = None if source.traits.cannot_run else OnnxRunner(verdict.finished.path, seconds)
        self.decisions: list[str] = []

    def plan(self, asked: Sequence[Profile]) -> list[tuple[Profile, list[Trial]]]:
        """Each profile, with trials at its three points if the model can be run."""
        planned = [
            self._plan({match_name(name, self._inputs, "input"): at for name, at in given.items()})
            for given in asked or [{}]
        ]
        if not asked and (profile := planned[0][0]):
            ranges = listed(
                f"{name} from {span.min} to {span.max}, best at {span.opt}" for name, span in profile.items()
            )
            self.decisions.append(f"The engine takes {ranges}. `tensorrt.profiles` chooses other shapes.")
        return planned

    def _plan(self, given: Profile) -> tuple[Profile, list[Trial]]:
        contents = {name: span for name, span in given.items() if self._gives_values(name, span)}
        spans = {name: span for name, span in given.items() if name not in contents}
        for name, span in spans.items():
            self._check_fits(name, span)
        points: dict[str, Sizes] = {}
        trials: dict[str, Trial | None] = {}
        for point in ("opt", "min", "max"):
            pinned = {name: getattr(span, point) for name, span in spans.items()}
            fixed = {name: getattr(span, point) for name, span in contents.items()}
            points[point], trials[point] = self._first_that_runs(point, pinned, fixed, points.get("opt"))
        free = [name for name, shape in self._inputs.items() if any(isinstance(size, str) for size in shape)]
        profile = {name: ShapeRange(**{point: points[point][name] for point in _POINTS}) for name in free}
        return profile | contents, [trial for point in _POINTS if (trial := trials[point])]

    def _gives_values(self, name: str, span: ShapeRange) -> bool:
        """For a short list of integers that decides a shape, a profile has its values."""
        shape, dtype = self._inputs[name], next(spec.dtype for spec in self._source.inputs if spec.name == name)
        return dtype.startswith("int") and (shape or [1]) == [len(span.min)] and not span.min == span.max == shape

    def _check_fits(self, name: str, span: ShapeRange) -> None:
        shape = self._inputs[name]
        sizes = zip(shape, span.min, span.max, strict=False)
        if len(shape) != len(span.min) or any(
            not low or (isinstance(own, int) and not low == high == own) for own, low, high in sizes
        ):
            message = f"{name} has the shape {shape}, so its profile cannot go from {span.min} to {span.max}."
            hint = "Give each fixed size as it is and each free one as 1 or more. `inputs` can free a fixed size."
            raise ModelkilnError("invalid_options", message, hint)

    def _first_that_runs(
        self, point: str, pinned: Sizes, contents: Sizes, best: Sizes | None
    ) -> tuple[Sizes, Trial | None]:
        refusal, tried = "", []
        for sizes in self._candidates(point, pinned, best):
            if sizes in tried:
                continue
            tried.append(sizes)
            try:
                return sizes, self._trial(point, sizes, contents) if self._runner else None
            except RunOutOfMemory:
                raise
            except RunError as error:
                refusal = refusal or str(error)
        shapes = listed(f"{name} {shape}" for name, shape in tried[0].items())
        message = f"The model does not run at the profile's {point}, {shapes}: {refusal}"
        raise ModelkilnError("invalid_options", message, "Give `tensorrt.profiles` shapes that the model takes.")

    def _candidates(self, point: str, pinned: Sizes, best: Sizes | None) -> Iterator[Sizes]:
        known = self._symbols_in(pinned)
        bound, limit = self._symbols_in(best or {}), min if point == "min" else max
        for guess in (*self._guesses(point), *([bound] if best else [])):
            within = {symbol: limit(size, bound.get(symbol, size)) for symbol, size in guess.items()}
            symbols = within | known
            sizes = {
                name: [symbols[at] if isinstance(at, str) else at for at in shape]
                for name, shape in self._inputs.items()
            }
            yield sizes | pinned

    def _guesses(self, point: str) -> Iterator[dict[str, int]]:
        """Sizes for every symbol: the caller's own, then usual ones, then those that validation found to work."""
        batch, free = {BATCH: _BATCHES[point]}, list(self._shapes.free_sizes)
        seen = [self._symbols_in({name: array.shape for name, array in trial.feed.items()}) for trial in self._seen]
        own = seen[0] if self._seen and self._seen[0].is_from_samples else self._shapes.saved_sizes
        if point == "opt" and own.keys() >= set(free):
            yield own | batch
        is_area = any(sum(at in free for at in shape) > 1 for shape in self._inputs.values())
        for size in (_SIDES if is_area else _LENGTHS)[point]:
            yield dict.fromkeys(free, size) | batch
        for symbols in sorted(seen, key=lambda sizes: sum(sizes[symbol] for symbol in free), reverse=point != "min"):
            yield symbols | batch
            yield symbols

    def _symbols_in(self, sizes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        pairs = (pair for name, shape in sizes.items() for pair in zip(self._inputs[name], shape, strict=True))
        return {symbol: size for symbol, size in pairs if isinstance(symbol, str)}

    def _trial(self, point: str, sizes: Sizes, contents: Sizes) -> Trial:
        assert self._runner
        axes = self._shapes.batch_axes
        batch = next((sizes[name][axis] for name, axis in axes.items()), 1)
        spare = self._reference.rows_needed(batch) - batch
        whole = {
            name: [size + spare * (axis == axes.get(name)) for axis, size in enumerate(shape)]
            for name, shape in sizes.items()
        }
        refusal = None
        for origin, feed in self._feeds(whole):
            feed |= {
                name: np.reshape(np.array(given, feed[name].dtype), feed[name].shape)
                for name, given in contents.items()
            }
            try:
                trial = self._reference.trial(f"{origin} at the profile's {point}", batch, feed)
                self._runner.run(trial.feed, list(trial.expected))
            except RunOutOfMemory:
                raise
            except RunError as error:
                refusal = refusal or error
                continue
            if {name: list(array.shape) for name, array in trial.feed.items()} != sizes:
                raise RunError("its inputs share one batch size")
            return trial
        raise refusal or RunError("no input could be made")

    def _feeds(self, sizes: Sizes) -> Iterator[tuple[str, Tensors]]:
        if samples := [trial for trial in self._seen if trial.is_from_samples]:
            fullest = max(samples, key=lambda trial: trial.batch or 1).whole_feed
            yield FROM_SAMPLES, {name: _tiled(array, sizes[name]) for name, array in fullest.items()}
            return
        for seed, style in enumerate(_STYLES):
            yield style.name, values.generate(self._source.inputs, sizes, self._usages, style, seed)


def _tiled(array: Array, shape: Sequence[int]) -> Array:
    for axis, size in enumerate(shape):
        array = array.take(range(size), axis, mode="wrap")
    return array
