"""Run the original at a profile's shapes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from modelkiln.conversion.check.continuation import SHORT_SEQUENCE, continued
from modelkiln.conversion.check.reference import Reference
from modelkiln.conversion.check.trials import values
from modelkiln.conversion.check.trials.input_usage import Usage
from modelkiln.conversion.core.errors import RunError, RunOutOfMemory
from modelkiln.conversion.core.tensors import BATCH, Array, Tensors, tiled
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
    longest_sequence: int  # The calls of its longest trial. A stream gets as many at opt, since error adds up.

    def first(self, point: Point) -> Trial:
        """The first trial that the original takes and gives real numbers for. Raises `RunError` if it takes none."""
        refusal, poor = RunError("no input could be made"), None
        calls = self.longest_sequence if point.name == "opt" else SHORT_SEQUENCE
        for origin, feeds in self._feeds(point, range(1), _FIRST_STYLES, calls):
            try:
                trial = self._trial(point, origin, feeds)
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
        for origin, feeds in self._feeds(point, range(1, 1 + len(_FURTHER_STYLES)), _FURTHER_STYLES, SHORT_SEQUENCE):
            try:
                trial = self._trial(point, origin, feeds)
            except RunOutOfMemory:
                raise
            except RunError:
                continue
            if _is_finite(trial):
                yield trial

    def _batch(self, point: Point) -> int:
        return self.reference.shapes.axis_sizes(point.sizes).get(BATCH, 1)

    def _feeds(
        self, point: Point, sample_numbers: range, styles: Sequence[values.Style], calls: int
    ) -> Iterator[tuple[str, list[Tensors]]]:
        """The feeds of each trial to try. Only a stream gets more than one."""
        axes, batch = self.reference.shapes.batch_axes, self._batch(point)
        spare, steps = (
            self.reference.rows_needed(batch) - batch,
            range(calls if self.reference.shapes.is_a_stream else 1),
        )
        sizes = {
            name: [size + spare * (axis == axes.get(name)) for axis, size in enumerate(shape)]
            for name, shape in point.sizes.items()
        }
        for start in sample_numbers[: max(len(self.samples) - sample_numbers.start, 0)]:
            given = (
                self.reference.padded(self.samples[(start + at) % len(self.samples)].original_feed) for at in steps
            )
            yield "your samples", [{name: tiled(array, sizes[name]) for name, array in each.items()} for each in given]
        inputs, every_style = self.reference.original.signature.inputs, (*_FIRST_STYLES, *_FURTHER_STYLES)
        for style in () if self.samples else styles:
            # Styles alone do not change a uint8 image.
            seeds = (every_style.index(style) + at * len(every_style) for at in steps)
            yield style.name, [values.generate(inputs, sizes, self.usages, style, seed) for seed in seeds]

    def _trial(self, point: Point, origin: str, feeds: list[Tensors]) -> Trial:
        for feed, (name, given) in product(feeds, point.contents.items()):
            feed[name] = np.reshape(np.array(given, feed[name].dtype), feed[name].shape)
        if mask := self.reference.shapes.history_mask:
            feeds = continued(feeds[0] | {mask: _with_left_padding(feeds[0][mask])}, self.reference.shapes)
        trial = self.reference.record_calls(
            f"{origin} at the profile's {point.name}", self._batch(point), feeds, is_from_samples=bool(self.samples)
        )
        if trial.first.input_sizes != point.sizes:
            raise RunError("its inputs must all have the same batch size")
        return trial


def _is_finite(trial: Trial) -> bool:
    return all(np.isfinite(array).all() for array in trial.first.expected.values() if array.dtype.kind == "f")


def _with_left_padding(mask: Array) -> Array:
    """A decoder's mask, in which each further row has one more token of padding, up to half of its length."""
    rows, length = mask.shape
    return np.asarray(np.arange(length) >= np.minimum(np.arange(rows), length // 2)[:, None], mask.dtype)
