"""Run the original at a profile's shapes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from modelkiln.conversion.check.reference import Reference
from modelkiln.conversion.check.trials import values
from modelkiln.conversion.check.trials.input_usage import Usage
from modelkiln.conversion.core.errors import RunError, RunOutOfMemory
from modelkiln.conversion.core.tensors import BATCH, Tensors, tiled
from modelkiln.conversion.core.trial import Call, Trial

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
    """A maker of trials at given shapes, from the caller's samples or else from generated values."""

    reference: Reference
    usages: dict[str, Usage]
    samples: Sequence[Call]  # The validation's calls that came from samples, the fullest first.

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
        return self.reference.shapes.axis_sizes(point.sizes).get(BATCH, 1)

    def _feeds(
        self, point: Point, samples: Sequence[Call], styles: Sequence[values.Style]
    ) -> Iterator[tuple[str, Tensors]]:
        axes, batch = self.reference.shapes.batch_axes, self._batch(point)
        spare = self.reference.rows_needed(batch) - batch
        sizes = {
            name: [size + spare * (axis == axes.get(name)) for axis, size in enumerate(shape)]
            for name, shape in point.sizes.items()
        }
        for padded in (self.reference.padded(call.original_feed) for call in samples):
            yield "your samples", {name: tiled(array, sizes[name]) for name, array in padded.items()}
        for style in () if self.samples else styles:
            seed = (*_FIRST_STYLES, *_FURTHER_STYLES).index(style)  # Styles alone do not change a uint8 image.
            yield style.name, values.generate(self.reference.original.signature.inputs, sizes, self.usages, style, seed)

    def _trial(self, point: Point, origin: str, feed: Tensors) -> Trial:
        for name, given in point.contents.items():
            feed[name] = np.reshape(np.array(given, feed[name].dtype), feed[name].shape)
        trial = self.reference.record(
            f"{origin} at the profile's {point.name}", self._batch(point), feed, is_from_samples=bool(self.samples)
        )
        if trial.first.input_sizes != point.sizes:
            raise RunError("its inputs share one batch size")
        return trial


def _is_finite(trial: Trial) -> bool:
    return all(np.isfinite(array).all() for array in trial.first.expected.values() if array.dtype.kind == "f")
