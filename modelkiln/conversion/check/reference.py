"""The original as a runner for any batch size, and the recording of its results as trials."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from modelkiln.conversion.check.continuation import continued
from modelkiln.conversion.core.batch_axes import BatchAxis, Layouts
from modelkiln.conversion.core.errors import RunError, RunOutOfMemory, RunTimeout
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.original import Original
from modelkiln.conversion.core.runner import Intermediate
from modelkiln.conversion.core.state_loop import replay
from modelkiln.conversion.core.tensors import Array, Tensors, digest_of, probe_name
from modelkiln.conversion.core.trial import Call, Trial

_FIRST_AXIS = BatchAxis(0, 0)
_SPARE = "modelkiln.spare/"  # With an input's name, it is the key of that input's spare rows.

# The original's results, by a digest of a whole sequence of feeds, so that another attempt does not run it again. A
# run that is to show whether the original repeats itself is kept apart. A refusal is kept too, since it may be slow.
ResultCache = dict[tuple[bytes, bool], list[Tensors] | RunError]


class NotRowByRow(RunError):
    """The original's results cannot be split into rows."""


@dataclass(frozen=True)
class Pin:
    """A value at which an input is held in every trial, because a random original then repeats itself."""

    name: str
    index: int | None  # Along the input's last axis, or None for the whole of it.
    value: int

    def __str__(self) -> str:
        return f"{self.name}{'' if self.index is None else f'[{self.index}]'} at {self.value}"

    @staticmethod
    def applied(pins: Sequence["Pin"], feed: Tensors) -> Tensors:
        pinned = feed | {pin.name: feed[pin.name].copy() for pin in pins}
        for pin in pins:
            pinned[pin.name][... if pin.index is None else (..., pin.index)] = pin.value
        return pinned


class Reference:
    """The original, run in slices of its own batch size where it takes no other."""

    def __init__(
        self,
        original: Original,
        shapes: InputShapes,
        layouts: Layouts,
        cache: ResultCache | None = None,
        pins: Sequence[Pin] = (),
    ) -> None:
        self.original, self.shapes, self.pins = original, shapes, pins
        self._layouts, self._cache = layouts, {} if cache is None else cache
        self._earlier: list[Tensors] = []  # The calls since the last reset, where each slice has a state of its own.

    def reset(self) -> None:
        self._earlier = []
        if self.shapes.state:
            self.original.reset()

    def upstream_of(self, output: str) -> Sequence[Intermediate]:
        return self.original.upstream_of(output)

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        """Run it on a call's `original_feed`, which may also force intermediate tensors."""
        forced = {key: array for key, array in feed.items() if key.removeprefix(_SPARE) not in self.shapes.shapes}
        padded, batch, outputs = self.padded(feed), self._batch_of(feed) or 1, self.original.signature.output_names
        if not (forced or self.shapes.state) and set(names) <= set(outputs):
            (results,) = self._outputs([padded], batch, is_a_repeat=True)
            return {name: results[name] for name in names}
        # The original holds one state, so each slice is taken through the earlier calls again.
        takes_turns = bool(self.shapes.state) and batch > (self.shapes.own_batch or batch)
        earlier, self._earlier = self._earlier, [*self._earlier, padded] * takes_turns

        def run(parts: list[Tensors], rows: range) -> list[Tensors]:
            values = {
                name: self._rows_of(name, array, batch, [row % batch for row in rows])
                for name, array in (forced.items() if self.shapes.own_batch else ())
            }
            if takes_turns:
                list(replay(self.original, parts[:-1], outputs))
            return [self.original.run(parts[-1] | forced | values, names or outputs)]

        return {} if takes_turns and not names else self._in_slices([*earlier, padded], batch, run)[0]

    def rows_needed(self, batch: int) -> int:
        """The batch size, rounded up to a whole number of the original's batches."""
        own = self.shapes.own_batch
        return -(-batch // own) * own if own else batch

    def record(self, description: str, batch: int, padded: Tensors, *, is_from_samples: bool = False) -> Trial:
        """Make a trial from a feed with `rows_needed(batch)` rows. For a model with state, a few calls follow it.

        The spare rows must not be copies, since a model that mixes rows could give the same results for copies.
        """
        return self.record_calls(description, batch, continued(padded, self.shapes), is_from_samples=is_from_samples)

    def record_calls(
        self, description: str, batch: int, feeds: Sequence[Tensors], *, is_from_samples: bool = False
    ) -> Trial:
        """Make a trial of consecutive calls. It ends early if the original refuses one, as past its last position."""
        feeds, spare = [Pin.applied(self.pins, padded) for padded in feeds], range(batch, self.rows_needed(batch))
        axes, calls = self.shapes.batch_axes, []
        for padded, expected in zip(feeds, self._outputs(feeds, batch, is_a_repeat=False), strict=False):
            feed = self.shapes.take(padded, range(batch)) if self.shapes.own_batch else padded
            rows = {_SPARE + name: padded[name].take(spare, axis) for name, axis in axes.items() if spare}
            calls.append(Call(feed, expected, self._batch_of(feed), rows))
        return Trial(description, calls, is_from_samples)

    def at_own_batch(self, trial: Trial) -> Trial:
        """A trial cut or filled to the one batch size that the original takes, if it takes only one."""
        size = self.shapes.own_batch
        if not size:
            return trial
        feeds = [self.shapes.take(self.padded(feed), range(size)) for feed in trial.original_feeds]
        return self.record_calls(trial.description, size, feeds, is_from_samples=trial.is_from_samples)

    def padded(self, original_feed: Tensors) -> Tensors:
        """A call's inputs with their spare rows joined on."""
        feed = {name: original_feed[name] for name in self.shapes.shapes}
        feed |= {
            name: np.concatenate([feed[name], original_feed[_SPARE + name]], axis)
            for name, axis in self.shapes.batch_axes.items()
            if _SPARE + name in original_feed
        }
        return Pin.applied(self.pins, feed)

    def _batch_of(self, feed: Tensors) -> int | None:
        return next((feed[name].shape[axis] for name, axis in self.shapes.batch_axes.items()), None)

    def _outputs(self, feeds: list[Tensors], batch: int, *, is_a_repeat: bool) -> list[Tensors]:
        def run(parts: list[Tensors], _rows: range) -> list[Tensors]:
            key = digest_of(*parts), is_a_repeat
            if key not in self._cache:
                try:
                    self._cache[key] = self._accepted_calls(parts)
                except RunOutOfMemory:
                    raise
                except RunError as error:
                    self._cache[key] = copy.copy(error)  # Without its traceback, which holds the arrays.
                    raise
            if isinstance(results := self._cache[key], RunError):
                raise copy.copy(results)
            return results

        return self._in_slices(feeds, batch, run)

    def _accepted_calls(self, feeds: list[Tensors]) -> list[Tensors]:
        results: list[Tensors] = []
        self.reset()
        try:
            results.extend(self.original.run(feed, self.original.signature.output_names) for feed in feeds)
        except RunError as error:
            if not results or isinstance(error, RunOutOfMemory | RunTimeout):
                raise
        return results

    def _in_slices(
        self, feeds: list[Tensors], batch: int, run: Callable[[list[Tensors], range], list[Tensors]]
    ) -> list[Tensors]:
        size = self.shapes.own_batch
        if size is None:
            return run(feeds, range(batch))
        slices = [range(start, start + size) for start in range(0, batch, size)]
        by_slice = [run([self.shapes.take(feed, rows) for feed in feeds], rows) for rows in slices]
        return [
            {name: self._joined(name, [result[name] for result in results], size, batch) for name in results[0]}
            for results in zip(*by_slice, strict=False)
        ]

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


def _by_example(name: str, array: Array, layout: BatchAxis, batch: int) -> Array:
    """The array with the batch's axis split in three: what lies outside the batch, the batch, and what is inside."""
    inside, left_over = divmod(array.shape[layout.index], layout.outside * batch)
    if left_over:
        raise NotRowByRow(f"{name} does not have a row for each example")
    return array.reshape(*array.shape[: layout.index], layout.outside, batch, inside, *array.shape[layout.index + 1 :])


def _merged(array: Array, layout: BatchAxis) -> Array:
    outside, batch, inside = array.shape[layout.index : layout.index + 3]
    return array.reshape(*array.shape[: layout.index], outside * batch * inside, *array.shape[layout.index + 3 :])
