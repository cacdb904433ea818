"""Run the original on a trial, in slices where it only takes its own batch size."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.passes.free_batch import Layouts
from modelkiln.conversion.passes.free_batch.tracker import BatchAxis
from modelkiln.conversion.sources.interface import Array, RunError, Source, Tensors, probe_name

FROM_SAMPLES = "your samples"
_FIRST_AXIS = BatchAxis(0, 0)

# The original's results, by a digest of their feed, so that another attempt does not run it again. A run that is to
# show whether the original repeats itself is kept apart.
Memory = dict[tuple[bytes, bool], Tensors]


class NotRowByRow(RunError):
    """The original's results cannot be split into rows."""


@dataclass(frozen=True)
class Trial:
    description: str
    batch: int | None
    feed: Tensors
    # `feed` with further examples, up to a whole number of the original's batches. They are not copies, since a
    # model that mixes rows could give the same results for copies.
    whole_feed: Tensors
    expected: Tensors

    @property
    def is_from_samples(self) -> bool:
        return FROM_SAMPLES in self.description


class Reference:
    def __init__(self, source: Source, shapes: InputShapes, layouts: Layouts, memory: Memory | None = None) -> None:
        self._memory = {} if memory is None else memory
        self._source, self._shapes, self._layouts = source, shapes, layouts
        self._own_batch = shapes.own_batch

    def rows_needed(self, batch: int) -> int:
        return -(-batch // self._own_batch) * self._own_batch if self._own_batch else batch

    def trial(self, description: str, batch: int, whole_feed: Tensors) -> Trial:
        """`whole_feed` has `rows_needed(batch)` rows."""
        feed = self._shapes.take(whole_feed, range(batch)) if self._own_batch else whole_feed
        rows = next((feed[name].shape[axis] for name, axis in self._shapes.batch_axes.items()), None)
        return Trial(description, rows, feed, whole_feed, self._outputs(whole_feed, batch, is_a_repeat=False))

    def again(self, trial: Trial, whole_feed: Tensors) -> Tensors:
        return self._outputs(whole_feed, trial.batch or 1, is_a_repeat=True)

    def inner(self, trial: Trial, whole_feed: Tensors, names: Sequence[str], forced: Tensors) -> Tensors:
        batch = trial.batch or 1

        def run(part: Tensors, rows: range) -> Tensors:
            values = {
                name: self._rows_of(name, array, batch, [row % batch for row in rows]) if self._own_batch else array
                for name, array in forced.items()
            }
            return self._source.run_inner(part, names, values)

        return self._in_slices(whole_feed, batch, run)

    def _outputs(self, whole_feed: Tensors, batch: int, *, is_a_repeat: bool) -> Tensors:
        def run(part: Tensors, _rows: range) -> Tensors:
            key = _digest(part), is_a_repeat
            if key not in self._memory:
                self._memory[key] = self._source.run(part)
            return self._memory[key]

        return self._in_slices(whole_feed, batch, run)

    def _in_slices(self, whole_feed: Tensors, batch: int, run: Callable[[Tensors, range], Tensors]) -> Tensors:
        size = self._own_batch
        if size is None:
            return run(whole_feed, range(batch))
        slices = [range(start, start + size) for start in range(0, batch, size)]
        results = [run(self._shapes.take(whole_feed, rows), rows) for rows in slices]
        return {name: self._joined(name, [result[name] for result in results], size, batch) for name in results[0]}

    def _layout(self, name: str) -> BatchAxis | None:
        return self._layouts.get(name, self._layouts.get(probe_name(name), _FIRST_AXIS))

    def _joined(self, name: str, parts: list[Array], size: int, batch: int) -> Array:
        first, layout = parts[0], self._layout(name)
        if layout is None and all(np.array_equal(part, first) for part in parts):
            return first
        if layout is None or first.ndim <= layout.index or any(part.shape != first.shape for part in parts):
            raise NotRowByRow(f"{name} does not have a row for each example")
        split = [_by_example(name, part, layout, size) for part in parts]
        return _merged(np.concatenate(split, layout.index + 1).take(range(batch), layout.index + 1), layout)

    def _rows_of(self, name: str, array: Array, batch: int, rows: list[int]) -> Array:
        layout = self._layout(name)
        return (
            _merged(_by_example(name, array, layout, batch).take(rows, layout.index + 1), layout) if layout else array
        )


def _digest(feed: Tensors) -> bytes:
    digest = hashlib.sha256()
    for name, array in feed.items():
        digest.update(
            repr((name, array.shape, array.dtype, array.tolist() if array.dtype == object else None)).encode()
        )
        digest.update(b"" if array.dtype == object else array.tobytes())
    return digest.digest()


def _by_example(name: str, array: Array, layout: BatchAxis, batch: int) -> Array:
    """With the batch's axis split in three: what lies outside the batch, the batch, and what lies inside it."""
    inside, left_over = divmod(array.shape[layout.index], layout.outside * batch)
    if left_over:
        raise NotRowByRow(f"{name} does not have a row for each example")
    return array.reshape(*array.shape[: layout.index], layout.outside, batch, inside, *array.shape[layout.index + 1 :])


def _merged(array: Array, layout: BatchAxis) -> Array:
    outside, batch, inside = array.shape[layout.index : layout.index + 3]
    return array.reshape(*array.shape[: layout.index], outside * batch * inside, *array.shape[layout.index + 3 :])
