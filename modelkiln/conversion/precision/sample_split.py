"""Split the caller's samples into those that calibrate int8 and those that judge a reduced model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from modelkiln.conversion.check.continuation import MOST_SAMPLE_CALLS, continued
from modelkiln.conversion.check.trials.samples import Samples, consecutive_calls
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.tensors import BATCH, Array, Tensors

LEAST_TO_SPLIT = 24
_MOST_FOR_CALIBRATION = 512
_EXTREME_SAMPLES = 64
_HELD_OUT_SHARE = 0.2
_LEAST_HELD_OUT = 8
_MOST_HELD_OUT = 96
_MOST_CALLS = 12
_LARGE_BATCH = 32
_VALUES_IN_A_CALL = 2**20
_MOST_CALLS_OF_A_STREAM = 4096

Calls = Sequence[Tensors]  # The feeds of one trial.


@dataclass(frozen=True)
class SampleSplit:
    """Two parts of the samples. Unless they are a stream's, those are seeded draws, since they may be in any order."""

    calibration_examples: int
    calibration: list[Calls]
    tuning: list[Calls]  # Some of the samples that calibrate, for choosing the layers that stay in float32.
    held_out: list[Calls]  # Empty if there are too few samples.


def split_samples(samples: Samples, shapes: InputShapes, tried_batch: int) -> SampleSplit:
    """Split the samples. `tried_batch` is the largest batch that the model has run at."""
    samples = samples.as_rows(shapes.shapes, shapes.batched)
    if shapes.is_a_stream:
        return _split_in_time(samples, shapes)
    found = {name: _example_axis(array, shapes.shapes[name]) for name, array in samples.arrays.items()}
    axes = {name: axis for name, axis in found.items() if axis is not None}
    count = max((samples.arrays[name].shape[axis] for name, axis in axes.items()), default=1)

    def feeds(examples: Array, batch: int) -> Iterator[Calls]:
        for start in range(0, len(examples), batch):
            chosen = examples.take(range(start, start + batch), mode="wrap")
            drawn = {name: samples.arrays[name].take(chosen, axis, mode="wrap") for name, axis in axes.items()}
            yield continued(Samples(samples.arrays | drawn).feed(shapes.shapes, batch, 0), shapes)

    fixed = _fixed_batch(samples, shapes, axes)
    values = sum(array.size for array in samples.arrays.values())
    # Each call is judged by itself, and in a small one a single outlier would decide. Ids may grow into large tensors.
    is_all_real = all(samples.arrays[name].dtype.kind == "f" for name in axes)
    largest = _LARGE_BATCH if is_all_real and tried_batch > 1 else tried_batch
    batch = fixed or min(max(_VALUES_IN_A_CALL * count // values, 1), largest)
    wanted = min(max(math.ceil(_HELD_OUT_SHARE * count), _LEAST_HELD_OUT), _MOST_CALLS * batch, _MOST_HELD_OUT)
    held = wanted if count >= LEAST_TO_SPLIT else 0
    order = np.random.default_rng(0).permutation(count)
    calibration = order[held:]
    if len(calibration) > _MOST_FOR_CALIBRATION:
        # A draw alone may miss the few samples that set the range. They go last, since the first ones also tune.
        extreme = _most_extreme(calibration, samples, axes)
        drawn = calibration[~np.isin(calibration, extreme)]
        calibration = np.concatenate([drawn[: _MOST_FOR_CALIBRATION - len(extreme)], extreme])

    def in_batches(examples: Array) -> list[Calls]:
        calls = math.ceil(len(examples) / batch)
        return list(feeds(examples, fixed or math.ceil(len(examples) / calls))) if calls else []

    tuning = calibration[: max(held, LEAST_TO_SPLIT)]
    return SampleSplit(
        len(calibration), list(feeds(calibration, fixed or 1)), in_batches(tuning), in_batches(order[:held])
    )


def _split_in_time(samples: Samples, shapes: InputShapes) -> SampleSplit:
    """Hold out the last of consecutive calls. A draw would give the state values that it never has in use."""
    calls = list(islice(consecutive_calls(samples, shapes, shapes.new_batch or 1), _MOST_CALLS_OF_A_STREAM))
    held = max(math.ceil(_HELD_OUT_SHARE * len(calls)), _LEAST_HELD_OUT) * (len(calls) >= LEAST_TO_SPLIT)
    first, last = calls[: len(calls) - held], calls[len(calls) - held :]
    return SampleSplit(len(first), [first], [first[:MOST_SAMPLE_CALLS]], [last] if last else [])


def _most_extreme(examples: Array, samples: Samples, axes: dict[str, int]) -> Array:
    """Those of the examples that have the least and the greatest real values."""
    real = {name: axis for name, axis in axes.items() if samples.arrays[name].dtype.kind == "f"}
    found, each = [examples[:0]], math.ceil(_EXTREME_SAMPLES / 2 / max(len(real), 1))
    for name, axis in real.items():
        array = samples.arrays[name]
        others = tuple(other for other in range(array.ndim) if other != axis)
        for peaks in (array.max(axis=others), -array.min(axis=others)):
            found.append(examples[np.argsort(peaks.take(examples, mode="wrap"), kind="stable")[-each:]])
    return np.unique(np.concatenate(found))


def _example_axis(array: Array, shape: Sequence[int | str]) -> int | None:
    """The axis along which an array has its examples, or None if it is one whole input."""
    if array.ndim > len(shape):
        return 0
    if BATCH in shape:
        return shape.index(BATCH)
    return None if not shape or isinstance(shape[0], str) or shape[0] == len(array) else 0


def _fixed_batch(samples: Samples, shapes: InputShapes, axes: dict[str, int]) -> int | None:
    """How many examples each call takes, unless that is free."""
    if any(samples.arrays[name].ndim > len(shapes.shapes[name]) for name in axes):
        return 1
    sizes = [shapes.shapes[name][axis] for name, axis in axes.items()]
    return max((size for size in sizes if isinstance(size, int)), default=shapes.new_batch if axes else 1)
