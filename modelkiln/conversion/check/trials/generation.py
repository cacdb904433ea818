"""Choose the trials: batch sizes, sizes of the other free dimensions, and styles of value."""

import logging
import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np

from modelkiln.conversion.check.continuation import MOST_SAMPLE_CALLS, SHORT_SEQUENCE, continued
from modelkiln.conversion.check.reference import NotRowByRow, Reference
from modelkiln.conversion.check.trials import table_values, values
from modelkiln.conversion.check.trials.input_usage import Usage
from modelkiln.conversion.check.trials.samples import Samples, consecutive_calls
from modelkiln.conversion.check.trials.structures import Structure, readings, with_structures
from modelkiln.conversion.core.errors import RunError, RunOutOfMemory, RunTimeout
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.tensors import BATCH, MOST_ELEMENTS, Tensors
from modelkiln.conversion.core.trial import Trial

_BATCH_SIZES = (1, 4, 8)
_FEWER_ROWS = (1, 2, 3)  # For examples that are so large that the usual batches would pass `_MAX_ELEMENTS`.
_STYLES = (values.UNIT, values.SIGNED, values.WIDE)
# Odd sizes, which no stride divides, alternate with the round ones that a U-Net insists on.
_AREAS = ((32, 48), (37, 29), (45, 54), (64, 64), (96, 64), (64, 128), (131, 157), (224, 224), (256, 256), (512, 512))
_LENGTHS = (
    *((12, 8), (7, 11), (33, 5), (64, 32), (101, 75), (128, 128)),
    *((256, 64), (301, 40), (512, 80), (1024, 256), (4001, 16), (16000, 16)),
)
_SOUND_LENGTHS = ((4001, 2), (16000, 2), (8192, 2), (48000, 2))
_RATIOS = (2, 3, 4, 8)  # Between two inputs' sizes, as when an upscaler also takes a plainly enlarged image.
_SHARES_OF_SAVED = (1, 0.7, 1.5, 0.5, 2, 0.75)
_MAX_ELEMENTS = 2**24  # In the inputs of one call.
_COSTLY_ELEMENTS = 2**12
_ABOUT_SHAPES = re.compile("incompatible shapes|dimensions? .*match|broadcast|must match the size", re.IGNORECASE)
_MAX_SAMPLE_TRIALS = 12
_SECONDS_FOR_STRUCTURES = 10

_log = logging.getLogger(__name__)


class NothingRuns(Exception):
    """The original accepted none of the inputs."""


@dataclass(frozen=True)
class _Sizing:
    free: tuple[int, int]
    first_ratio: int = 1
    later_ratio: int = 1
    batch_is_a_length: bool = False
    others_follow_the_batch: bool = False  # An input without a batch has it unnamed, as a recurrent state does.
    of_saved: float = 1  # The share of its saved size that a dimension gets, where the upload has fixed it.


def batch_sizes(shapes: InputShapes) -> list[int]:
    if not shapes.batched:
        return [1] * len(_STYLES)
    one = sum(math.prod(size for size in shapes.shapes[name] if isinstance(size, int)) for name in shapes.batched)
    sizes = _BATCH_SIZES if one * max(_BATCH_SIZES) <= _MAX_ELEMENTS else _FEWER_ROWS
    beyond = [shapes.own_batch + 1] if shapes.own_batch and shapes.own_batch >= max(sizes) else []
    return [*sizes, *beyond]


def trials_from_samples(samples: Samples, reference: Reference, batches: Sequence[int]) -> list[Trial]:
    shapes = reference.shapes
    if shapes.own_batch or len(set(batches)) == 1:  # The batch size is then not the samples' to choose.
        samples = samples.as_rows(shapes.shapes, shapes.batched)
    trials: list[Trial] = []
    refusal = None
    for batch, start, feeds in _sample_sequences(samples, reference, batches):
        try:
            description = f"your samples from number {start}"
            trials.append(reference.record_calls(description, batch, feeds, is_from_samples=True))
        except NotRowByRow:
            raise
        except RunError as error:
            refusal = error
    if not trials:
        raise NothingRuns(str(refusal))
    return trials


def trial_from_example(example: Tensors, reference: Reference) -> Trial:
    """The trial on the inputs that the original was exported with."""
    batch = reference.shapes.axis_sizes({name: array.shape for name, array in example.items()}).get(BATCH, 1)
    try:
        return reference.record("the example that it was exported with", batch, example)
    except RunError as error:
        raise NothingRuns(str(error)) from error


def _sample_sequences(
    samples: Samples, reference: Reference, batches: Sequence[int]
) -> Iterator[tuple[int, int, list[Tensors]]]:
    """Each trial's batch size, first example and calls. A stream gets them all in order, and a decoder as prompts."""
    shapes = reference.shapes
    if shapes.is_a_stream:
        for number, batch in enumerate(dict.fromkeys(batches)):
            feeds = consecutive_calls(samples, shapes, reference.rows_needed(batch), least=SHORT_SEQUENCE)
            yield batch, 0, list(islice(feeds, SHORT_SEQUENCE if number else MOST_SAMPLE_CALLS))
        return
    for batch, start in _sample_runs(samples, shapes, batches):
        yield batch, start, continued(samples.feed(shapes.shapes, reference.rows_needed(batch), start), shapes)


def _sample_runs(samples: Samples, shapes: InputShapes, batches: Sequence[int]) -> list[tuple[int, int]]:
    """Each trial's batch size and first example. Too many samples are drawn from end to end, and at their extremes."""
    count = samples.count(shapes.shapes)
    fixed_rows = [shape[0] for shape in shapes.shapes.values() if shape and isinstance(shape[0], int)]
    stacked = any(samples.arrays[name].ndim > len(shape) > 0 for name, shape in shapes.shapes.items())
    runs, start = [], 0
    for number, batch in enumerate(islice(cycle(batches), _MAX_SAMPLE_TRIALS)):
        if start >= count and number >= len(set(batches)):
            break
        runs.append((batch, start % count))
        start += 1 if stacked else batch if shapes.batched else min(fixed_rows, default=1)
    if start >= count:
        return runs
    spread = [(batch, at + (count - start) * number // (len(runs) - 1)) for number, (batch, at) in enumerate(runs)]
    return [*spread, *((batches[0], at) for at in samples.extremes(shapes.shapes))]


class TrialGenerator:
    """A search for generated inputs that the original accepts and gives real numbers for."""

    def __init__(self, reference: Reference, usages: dict[str, Usage]) -> None:
        self._reference, self._usages = reference, usages
        self._original, self._shapes = reference.original, reference.shapes
        self._seed, self._has_timed_out = 0, False
        self._refusal: RunError | None = None
        self._of_sizes: set[str] = set()  # Refusals, without their numbers, that every style has met at some sizes.
        self._poor: list[Trial] = []
        self._structures: dict[str, Structure] = {}

    def make(self, batches: Sequence[int]) -> list[Trial]:
        trials = self._good_trials(batches) or self._structured_trials(batches)
        # NaN or empty results are better than none: the check is then reported as weak.
        by_size = {str([array.shape for array in trial.first.feed.values()]): trial for trial in self._poor}
        trials = trials or list(by_size.values())[: len(batches)]
        if not trials:
            raise self._refusal if isinstance(self._refusal, RunOutOfMemory) else NothingRuns(str(self._refusal))
        return trials

    def _structured_trials(self, batches: Sequence[int]) -> list[Trial]:
        """Trials in which some inputs describe the others: all styles for one reading, and one each for some more."""
        found = list(islice(self._accepted_readings(batches[1]), len(_STYLES)))
        if not found:
            return []
        self._structures = found[0][0]
        return [*self._good_trials(batches), *(trial for _, trial in found)]

    def _accepted_readings(self, batch: int) -> Iterator[tuple[dict[str, Structure], Trial]]:
        if self._shapes.own_batch:  # Such inputs have no rows, so their first axis is not a batch to be freed.
            return
        sizing, deadline = next(self._sizing_families())[0], time.monotonic() + _SECONDS_FOR_STRUCTURES
        specs = [spec for spec in self._original.signature.inputs if not self._usages[spec.name].is_unchecked_id]
        for structures in readings(specs, self._sizes(batch, sizing), self._original.input_facts.output_shapes):
            self._structures = structures
            yield from ((structures, trial) for trial in self._first_good(batch, sizing, [values.UNIT]))
            if time.monotonic() > deadline:
                return

    def _good_trials(self, batches: Sequence[int]) -> list[Trial]:
        sizings = self._accepted_sizings(batches[0])
        trials = []
        for batch, style, sizing in zip(batches, cycle(_STYLES), cycle(sizings), strict=False):
            trials += self._first_good(batch, sizing, (style, values.PADDED_POSITIVE, *values.CAUTIOUS))
        if sizings:
            if any(usage.table_rows and not usage.is_unchecked_id for usage in self._usages.values()):
                trials += self._first_good(batches[1], sizings[0], [values.NEGATIVE_IDS])
            if self._has_a_range_of_its_own():
                trials += self._first_good(batches[1], sizings[0], [values.NORMALISED])
            if rows := table_values.rows_to_cover(self._usages, self._sizes(1, sizings[0])):
                styles = [values.EVERY_KEY, values.EVERY_KNOWN_KEY]
                trials += self._first_good(rows if self._shapes.batched else 1, sizings[0], styles)
            if len(self._free_inputs()) > 1 and not self._shapes.saved_sizes and sizings[0] == _Sizing(sizings[0].free):
                trials += self._first_good(batches[0], replace(sizings[0], later_ratio=2), [values.UNIT])
        return trials

    def first(self, batch: int) -> Trial:
        """The first trial that the original accepts."""
        for sizing in (sizing for family in self._sizing_families() for sizing in family):
            if trials := self._first_good(batch, sizing, (values.UNIT, *values.CAUTIOUS)):
                return trials[0]
        raise NothingRuns(str(self._refusal))

    def _has_a_range_of_its_own(self) -> bool:
        """Whether some input is normalised in a way that the usual ranges, of pixels too, do not suit."""
        return any(
            usage.normalisation and not (usage.is_pixels and len(self._shapes.shapes[name]) == 4)
            for name, usage in self._usages.items()
        )

    def _free_inputs(self) -> list[str]:
        return [name for name, shape in self._shapes.shapes.items() if _free_axes(shape)]

    def _accepted_sizings(self, batch: int) -> list[_Sizing]:
        may_be_a_length = not self._shapes.own_batch and all(len(shape) < 2 for shape in self._shapes.shapes.values())
        if not self._free_inputs() and not may_be_a_length:
            return [_Sizing(_LENGTHS[0])]  # There is nothing to find out.
        for family in self._sizing_families():
            probes = (values.UNIT, *values.CAUTIOUS)
            accepted = list(islice((size for size in family if self._first_good(batch, size, probes)), len(_STYLES)))
            if accepted:
                return accepted
        return []

    def _sizing_families(self) -> Iterator[list[_Sizing]]:
        is_area = any(len(_free_axes(shape)) > 1 and len(shape) > 2 for shape in self._shapes.shapes.values())
        sizes = _AREAS if is_area else _LENGTHS
        if self._shapes.saved_sizes:
            yield [_Sizing(free, of_saved=share) for share, free in zip(_SHARES_OF_SAVED, cycle(sizes), strict=False)]
            return
        if not is_area and any(self._usages[name].is_sound for name in self._free_inputs()):
            yield [_Sizing(free) for free in _SOUND_LENGTHS]
        yield [_Sizing(free) for free in (sizes if self._free_inputs() else sizes[:1])]
        if self._shapes.batched and set(self._free_inputs()).difference(self._shapes.batched):
            yield [_Sizing(free, others_follow_the_batch=True) for free in sizes]
        if len(self._free_inputs()) > 1:
            for ratio in _RATIOS:
                yield [_Sizing(free, later_ratio=ratio) for free in sizes[:4]]
                yield [_Sizing(free, first_ratio=ratio) for free in sizes[:4]]
        if self._shapes.batched and not self._shapes.own_batch:
            yield [_Sizing(free, batch_is_a_length=True) for free in sizes]

    def _first_good(self, batch: int, sizing: _Sizing, styles: Sequence[values.Style]) -> list[Trial]:
        """The trial for the first style that the original takes and gives real numbers for, if any."""
        batch = sizing.free[0] if sizing.batch_is_a_length else batch
        sizes = self._sizes(self._reference.rows_needed(batch), sizing)
        elements = sum(map(math.prod, sizes.values()))
        if elements > (_MAX_ELEMENTS if sizing.batch_is_a_length else MOST_ELEMENTS):
            self._refusal = self._refusal or RunError(f"at the usual sizes, its inputs have {elements:,} values")
            return []
        refusals, is_costly = list[str](), elements > _COSTLY_ELEMENTS
        for style in styles:
            # A model may refuse its inputs' sizes only in its last layer, and then does so for any values.
            if self._has_timed_out or (is_costly and self._of_sizes.intersection(refusals)):
                return []
            feeds = [self._feed(sizes, style) for _ in range(SHORT_SEQUENCE if self._shapes.is_a_stream else 1)]
            _log.info("Trying %s at %s", style.name, sizes)
            try:
                trial = self._reference.record_calls(
                    style.name, batch, feeds if feeds[1:] else continued(feeds[0], self._shapes)
                )
            except NotRowByRow:
                raise
            except RunError as error:
                _log.info("The original refuses that: %s", error)
                self._has_timed_out = isinstance(error, RunTimeout)
                refusals.append(re.sub(r"\d+", "", str(error)))
                self._refusal = self._refusal or error
                continue
            if not self._is_poor(trial.calls[-1].expected):  # A stream may give nothing until its window is full.
                return [trial]
            self._poor.append(trial)
        if len(refusals) == len(styles) > 1 and len(set(refusals)) == 1 and _ABOUT_SHAPES.search(refusals[0]):
            self._of_sizes.add(refusals[0])
        return []

    def _feed(self, sizes: dict[str, list[int]], style: values.Style) -> Tensors:
        self._seed += 1
        feed = values.generate(self._original.signature.inputs, sizes, self._usages, style, self._seed)
        return with_structures(feed, self._structures, self._seed)

    def _is_poor(self, outputs: Tensors) -> bool:
        """Whether the outputs are empty or hold NaN. Runtimes differ in how they pass it on, and in what overflows."""
        floats = [array for array in outputs.values() if array.dtype.kind == "f"]
        may_overflow = self._original.rounding.resolution > 0
        if any((~np.isfinite(array) if may_overflow else np.isnan(array)).any() for array in floats):
            return True
        return all(array.size == 0 for array in outputs.values())

    def _sizes(self, rows: int, sizing: _Sizing) -> dict[str, list[int]]:
        free_inputs = self._free_inputs()
        symbols = {symbol: math.ceil(size * sizing.of_saved) for symbol, size in self._shapes.saved_sizes.items()}
        symbols[BATCH] = rows
        for name, shape in self._shapes.shapes.items():
            ratio = sizing.first_ratio if [name] == free_inputs[:1] else sizing.later_ratio
            follows = sizing.others_follow_the_batch and BATCH not in shape
            for axis, size in zip(_free_axes(shape), cycle(sizing.free), strict=False):
                symbols.setdefault(str(shape[axis]), rows if follows else size * ratio)
        return self._shapes.at(symbols)


def _free_axes(shape: Sequence[int | str]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if isinstance(size, str) and size != BATCH]
