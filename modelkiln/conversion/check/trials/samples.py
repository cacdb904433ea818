"""The caller's own inputs, as arrays of examples."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.sample_files import misfit
from modelkiln.conversion.core.tensors import BATCH, Array, Shapes, Tensors


@dataclass(frozen=True)
class Samples:
    """The caller's arrays. One with its input's rank has a row for each example; one with more holds whole inputs."""

    arrays: Tensors

    def count(self, shapes: Shapes) -> int:
        """How many examples there are. Raises if the arrays do not fit these input shapes."""
        for name, array in self.arrays.items():
            shape = shapes[name]
            given = array.shape[1:]
            wanted = shape if array.ndim > len(shape) else shape[1:]
            if len(given) != len(wanted) or any(
                isinstance(a, int) and a != b for a, b in zip(wanted, given, strict=True)
            ):
                raise misfit(f"The samples for {name} have the shape {list(array.shape)}, but it takes {list(shape)}.")
        return max(_examples_in(array, shapes[name]) for name, array in self.arrays.items())

    def as_rows(self, shapes: Shapes, names: Collection[str]) -> "Samples":
        """The samples, with the whole batches that were given for these inputs joined into one array of rows."""
        stacked = [name for name in names if self.arrays[name].ndim > len(shapes[name])]
        return Samples(
            self.arrays | {name: np.concatenate(self.arrays[name], shapes[name].index(BATCH)) for name in stacked}
        )

    def extremes(self, shapes: Shapes) -> list[int]:
        """The examples with the largest array's highest and lowest value."""
        name = max(self.arrays, key=lambda name: self.arrays[name].size)
        array, shape = self.arrays[name], shapes[name]
        if array.dtype.kind not in "fiu" or not array.ndim:
            return []
        axis = _axis_of_examples(array, shape)
        return sorted({int(np.unravel_index(at, array.shape)[axis]) for at in (array.argmax(), array.argmin())})

    def feed(self, shapes: Shapes, batch: int, start: int) -> Tensors:
        """Examples from `start` on, going round again when they run out."""
        return {name: _take(array, shapes[name], batch, start) for name, array in self.arrays.items()}


def consecutive_calls(samples: Samples, shapes: InputShapes, rows: int, least: int = 1) -> Iterator[Tensors]:
    """The samples in order, as the calls of a stream. A further row of a free batch runs one example ahead."""
    count = samples.count(shapes.shapes)
    is_stacked = any(samples.arrays[name].ndim > len(shape) > 0 for name, shape in shapes.shapes.items())
    fixed = [shape[0] for shape in shapes.shapes.values() if shape and isinstance(shape[0], int)]
    step = 1 if is_stacked else shapes.own_batch or (1 if shapes.batched else min(fixed, default=1))
    return (samples.feed(shapes.shapes, rows, start) for start in range(0, max(count, least * step), step))


def _axis_of_examples(array: Array, shape: Sequence[int | str]) -> int:
    return shape.index(BATCH) if array.ndim == len(shape) and BATCH in shape else 0


def _examples_in(array: Array, shape: Sequence[int | str]) -> int:
    return int(array.shape[_axis_of_examples(array, shape)]) if array.ndim else 1


def _take(array: Array, shape: Sequence[int | str], batch: int, start: int) -> Array:
    if array.ndim == 0:
        return array
    if array.ndim > len(shape):
        return np.asarray(array[start % len(array)], array.dtype)
    if BATCH in shape:
        return np.take(array, range(start, start + batch), shape.index(BATCH), mode="wrap")
    if isinstance(shape[0], str) or shape[0] == len(array):  # It is one whole input.
        return array
    return np.take(array, range(start, start + shape[0]), axis=0, mode="wrap")


def as_samples(arrays: Tensors, inputs: list[TensorSpec]) -> Samples:
    """The arrays in their inputs' types. Raises if that would change an integer."""
    return Samples({spec.name: _as_type(arrays[spec.name], spec) for spec in inputs})


def _as_type(array: Array, spec: TensorSpec) -> Array:
    if array.size == 0:
        raise misfit(f"The samples for {spec.name} are empty.")
    if spec.dtype == "string" and array.dtype.kind in "SUO":
        return (np.char.decode(array) if array.dtype.kind == "S" else array).astype(object)
    if spec.dtype != "string" and array.dtype.kind in "biuf":
        converted = array.astype(spec.dtype, order="C", copy=False)
        if converted.dtype.kind == "f" or np.array_equal(converted, array):
            return converted
    raise misfit(f"The samples for {spec.name} are {array.dtype}, with values that {spec.dtype} cannot hold.")
