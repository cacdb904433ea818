"""Run the original at a profile's shapes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.check.reference import FROM_SAMPLES, Reference, Trial
from modelkiln.conversion.check.trials import values
from modelkiln.conversion.check.trials.input_usage import Usage
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.sources.interface import Array, RunError, RunOutOfMemory, Tensors

_FIRST_STYLES = (values.UNIT, values.PADDED_POSITIVE, *values.CAUTIOUS)
_FURTHER_STYLES = (values.SIGNED, values.WIDE)

Sizes = dict[str, list[int]]


@dataclass(frozen=True)
class Point:
    """A profile's min, opt or max: each input's shape, and the values of those that decide a shape."""

    name: str
    sizes: Sizes
    contents: Sizes


@dataclass(frozen=True)
class ProfileTrials:
    inputs: list[TensorSpec]
    shapes: InputShapes
    usages: dict[str, Usage]
    reference: Reference
    samples: Sequence[Trial]  # The validation's trials that came from samples, the fullest first.

    def first(self, point: Point) -> Trial:
        """The first trial that the original takes and gives real numbers for. Raises `RunError` if it takes none."""
        refusal, poor = RunError("no input could be made"), None
        for origin, feed in self._feeds(point, self.samples[:1], _FIRST_STYLES):
            try:
                trial = self._trial(point, origin, feed)
            except RunOutOfMemory:
                raise
            except RunError as error:
                refusal = error
                continue
            if _is_finite(trial):
                return trial
            poor = poor or trial
        if poor is None:
            raise refusal
        return poor

    def further(self, point: Point) -> Iterator[Trial]:
        """Trials with other values. Those in 0…1 alone would not show, say, a missing ReLU on an input."""
        for origin, feed in self._feeds(point, self.samples[1 : 1 + len(_FURTHER_STYLES)], _FURTHER_STYLES):
            try:
                trial = self._trial(point, origin, feed)
            except RunOutOfMemory:
                raise
            except RunError:
                continue
            if _is_finite(trial):
                yield trial

    def _batch(self, point: Point) -> int:
        return next((point.sizes[name][axis] for name, axis in self.shapes.batch_axes.items()), 1)

    def _feeds(
        self, point: Point, samples: Sequence[Trial], styles: Sequence[values.Style]
    ) -> Iterator[tuple[str, Tensors]]:
        axes, batch = self.shapes.batch_axes, self._batch(point)
        spare = self.reference.rows_needed(batch) - batch
        sizes = {
            name: [size + spare * (axis == axes.get(name)) for axis, size in enumerate(shape)]
            for name, shape in point.sizes.items()
        }
        for trial in samples:
            yield FROM_SAMPLES, {name: _tiled(array, sizes[name]) for name, array in trial.whole_feed.items()}
        for seed, style in enumerate(() if self.samples else styles):
            yield style.name, values.generate(self.inputs, sizes, self.usages, style, seed)

    def _trial(self, point: Point, origin: str, feed: Tensors) -> Trial:
        for name, given in point.contents.items():
            feed[name] = np.reshape(np.array(given, feed[name].dtype), feed[name].shape)
        trial = self.reference.trial(f"{origin} at the profile's {point.name}", self._batch(point), feed)
        if {name: list(array.shape) for name, array in trial.feed.items()} != point.sizes:
            raise RunError("its inputs share one batch size")
        return trial


def _is_finite(trial: Trial) -> bool:
    return all(np.isfinite(array).all() for array in trial.expected.values() if array.dtype.kind == "f")


def _tiled(array: Array, shape: Sequence[int]) -> Array:
    for axis, size in enumerate(shape):
        array = array.take(range(size), axis, mode="wrap")
    return array
