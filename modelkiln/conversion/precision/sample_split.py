"""Split the caller's samples into those that calibrate int8 and those that judge a reduced model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from modelkiln.conversion.check.trials.samples import Samples
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.tensors import BATCH, Array, Tensors

LEAST_TO_SPLIT = 24
_MOST_FOR_CALIBRATION = 512
_HELD_OUT_SHARE = 0.2
_LEAST_HELD_OUT = 8
_MOST_CALLS = 12
_VALUES_IN_A_CALL = 2**20


@dataclass(frozen=True)
class SampleSplit:
    """Two seeded draws from all of the samples, which may be in any order, such as by class or by time."""

    calibration_examples: int
    calibration: Iterator[Tensors]
    tuning: list[Tensors]  # Some of the samples that calibrate, for choosing the layers that stay in float32.
    held_out: list[Tensors]  # Empty if there are too few samples.


def split_samples(samples: Samples, shapes: InputShapes, largest_batch: int) -> SampleSplit:
    """Split the samples. `largest_batch` is the largest that the model is known to take."""
    samples = samples.as_rows(shapes.shapes, shapes.batched)
    found = {name: _example_axis(array, shapes.shapes[name]) for name, array in samples.arrays.items()}
    axes = {name: axis for name, axis in found.items() if axis is not None}
    count = max((samples.arrays[name].shape[axis] for name, axis in axes.items()), default=1)

    def feeds(examples: Array, batch: int) -> Iterator[Tensors]:
        for start in range(0, len(examples), batch):
            chosen = examples.take(range(start, start + batch), mode="wrap")
            drawn = {name: samples.arrays[name].take(chosen, axis, mode="wrap") for name, axis in axes.items()}
            yield Samples(samples.arrays | drawn).feed(shapes.shapes, batch, 0)

    fixed = _fixed_batch(samples, shapes, axes)
    values = sum(array.size for array in samples.arrays.values())
    batch = fixed or min(max(_VALUES_IN_A_CALL * count // values, 1), largest_batch)
    wanted = min(max(math.ceil(_HELD_OUT_SHARE * count), _LEAST_HELD_OUT), _MOST_CALLS * batch)
    held = wanted if count >= LEAST_TO_SPLIT else 0
    order = np.random.default_rng(0).permutation(count)
    calibration = order[held:][:_MOST_FOR_CALIBRATION]

    def in_batches(examples: Array) -> list[Tensors]:
        return list(feeds(examples, fixed or min(batch, len(examples)))) if len(examples) else []

    tuning = calibration[: max(held, LEAST_TO_SPLIT)]
    return SampleSplit(len(calibration), feeds(calibration, fixed or 1), in_batches(tuning), in_batches(order[:held]))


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
