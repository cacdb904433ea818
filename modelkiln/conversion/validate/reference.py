"""Run the original on a trial, in slices where it only takes its own batch size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from modelkiln.conversion.input_shapes import InputShapes
from modelkiln.conversion.sources.interface import Array, RunError, Source, Tensors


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


class Reference:
    def __init__(self, source: Source, shapes: InputShapes) -> None:
        self._source = source
        self._own_batch = shapes.own_batch
        self._batched = shapes.batched

    def rows_needed(self, batch: int) -> int:
        return -(-batch // self._own_batch) * self._own_batch if self._own_batch else batch

    def trial(self, description: str, batch: int, whole_feed: Tensors) -> Trial:
        """`whole_feed` has `rows_needed(batch)` rows."""
        feed = {name: array[:batch] if name in self._batched else array for name, array in whole_feed.items()}
        expected = self._in_slices(whole_feed, batch, lambda part, _number: self._source.run(part))
        return Trial(description, batch if self._batched else None, feed, whole_feed, expected)

    def again(self, trial: Trial, whole_feed: Tensors) -> Tensors:
        return self._in_slices(whole_feed, trial.batch or 1, lambda part, _number: self._source.run(part))

    def inner(self, trial: Trial, whole_feed: Tensors, names: Sequence[str], forced: Tensors) -> Tensors:
        batch = trial.batch or 1
        slices = self.rows_needed(batch) // (self._own_batch or batch)

        def part_of(array: Array, number: int) -> Array:
            whole = np.resize(array, (len(array) // batch * self.rows_needed(batch), *array.shape[1:]))
            return np.split(whole, slices)[number]

        def run(part: Tensors, number: int) -> Tensors:
            values = {name: part_of(array, number) for name, array in forced.items()} if self._own_batch else forced
            return self._source.run_inner(part, names, values)

        return self._in_slices(whole_feed, batch, run)

    def _in_slices(self, whole_feed: Tensors, batch: int, run: Callable[[Tensors, int], Tensors]) -> Tensors:
        size = self._own_batch
        if size is None:
            return run(whole_feed, 0)
        results = [
            run(
                {
                    name: array[start : start + size] if name in self._batched else array
                    for name, array in whole_feed.items()
                },
                start // size,
            )
            for start in range(0, batch, size)
        ]
        joined = {}
        for name, first in results[0].items():
            if first.ndim == 0 or len(first) % size or any(result[name].shape != first.shape for result in results):
                raise NotRowByRow(f"{name} does not have a row for each example")
            joined[name] = np.concatenate([result[name] for result in results])[: len(first) // size * batch]
        return joined
