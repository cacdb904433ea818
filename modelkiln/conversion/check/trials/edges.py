"""Make the edge trials: variations of an ordinary trial, on the values and sizes at which exports go wrong."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from modelkiln.conversion.check.reference import NotRowByRow, Reference
from modelkiln.conversion.check.trials.branches import BranchTrials
from modelkiln.conversion.check.trials.edge_sizes import edge_sizes
from modelkiln.conversion.check.trials.edge_values import EdgeValues
from modelkiln.conversion.check.trials.generation import NothingRuns, trial_from_example
from modelkiln.conversion.check.trials.graph_constants import GraphConstants
from modelkiln.conversion.check.trials.input_usage import Usage
from modelkiln.conversion.check.trials.resizing import resized
from modelkiln.conversion.core.errors import RunError, RunTimeout
from modelkiln.conversion.core.tensors import BATCH, Tensors
from modelkiln.conversion.core.trial import Trial

_ROWS = 4
_COSTLY_ROWS = 2  # The fewest that still have a padded row beside a full one.
_LARGE = 2**15  # Elements in one example: a picture of about 100 by 100.
_MAX_SIZE_TRIALS = 24
_MAX_BATCH_TRIALS = 4
_ELEMENTS_FOR_SIZES = 2**20  # In the inputs, or the outputs, of all size trials together.
_LARGEST_SIZE = 2**12

_log = logging.getLogger(__name__)


class EdgeTrials:
    """The edge trials that the original accepts, made one at a time. The first run that times out ends them.

    `omissions` gets a warning for the trials that could not be made. A model that `is_costly` to run gets the same
    sizes, with fewer rows at each.
    """

    def __init__(
        self,
        reference: Reference,
        ordinary: Sequence[Trial],
        usages: Mapping[str, Usage],
        constants: GraphConstants,
        *,
        is_costly: bool = False,
    ) -> None:
        self._reference, self._shapes, self._usages, self._constants = reference, reference.shapes, usages, constants
        # The second has signs and padding. Rows that mix show only in a batch beyond the original's own.
        calls = [trial.first for trial in ordinary[1:] or ordinary]
        call = next((each for each in calls if (each.batch or 0) > (self._shapes.own_batch or 0)), calls[0])
        self._feed, self._batch = reference.padded(call.original_feed), call.batch or 1
        self._sizes = self._shapes.axis_sizes(call.input_sizes)
        self._is_large = _elements(call.feed) > _LARGE * self._batch
        # Large outputs from small inputs, as of an encoder of ids, mean much work for each element.
        self._growth = max(_elements(call.expected) // max(_elements(call.feed), 1), 1)
        self._accepted = [trial.first.input_sizes for trial in ordinary]
        self._is_costly, self._has_timed_out = is_costly, False
        self.omissions: list[str] = []

    def __iter__(self) -> Iterator[Trial]:
        rows = 1 if self._is_large else self._batch if self._shapes.own_batch else _ROWS
        is_known = self._shapes.at(self._sizes | {BATCH: rows}) in self._accepted
        if self._shapes.batched and rows < self._batch and (is_known or self._at({BATCH: rows})):
            self._feed, self._batch = self._resized({BATCH: rows}), rows
            self._sizes[BATCH] = rows
        yield from self._on_values()
        branches = BranchTrials(self._constants.branches, self._shapes, self._sizes)
        self.omissions += branches.warnings()
        yield from branches.made_with(self._at)
        yield from self._at_sizes()
        yield from self._on_empty_lists()
        yield from self._at_batch_sizes()
        yield from self._on_the_example()

    def _record(self, description: str, batch: int, feed: Tensors) -> list[Trial]:
        if self._has_timed_out:
            return []
        _log.info("Trying %s", description)
        try:
            with np.errstate(all="ignore"):
                return [self._reference.record(description, batch, feed)]
        except NotRowByRow:
            raise
        except RunError as error:
            _log.info("The original refuses %s: %s", description, error)
            if isinstance(error, RunTimeout):
                self._has_timed_out = True
                self.omissions.append(
                    f'The original did not finish in time on "{description}", so the edge trials from that one on did '
                    "not run. MODELKILN_TRIAL_SECONDS sets the limit."
                )
            return []

    def _on_values(self) -> Iterator[Trial]:
        seen = [self._feed]
        for description, changed in EdgeValues(self._feed, self._usages, self._constants, is_large=self._is_large):
            feed = self._feed | changed
            if not any(all(np.array_equal(feed[name], other[name]) for name in feed) for other in seen):
                seen.append(feed)
                yield from self._record(description, self._batch, feed)

    def _resized(self, sizes: Mapping[str, int]) -> Tensors:
        rows = self._reference.rows_needed(sizes.get(BATCH, self._batch))
        return resized(self._feed, self._shapes.at({**self._sizes, **sizes, BATCH: rows}), self._usages)

    def _at(self, sizes: Mapping[str, int]) -> list[Trial]:
        """The trial at these sizes, unless the original refuses them or makes nothing of them."""
        description = " and ".join(f"{symbol} at {size}" for symbol, size in sizes.items())
        trials = self._record(description, sizes.get(BATCH, self._batch), self._resized(sizes))
        outputs = [array for trial in trials for array in trial.first.expected.values()]
        # A window that is larger than its input gives an empty result in some frameworks, and an error in others.
        is_empty = any(not array.size for array in outputs) and not self._constants.selects
        return [] if is_empty or any(x.dtype.kind == "f" and np.isnan(x).any() for x in outputs) else trials

    def _at_sizes(self) -> Iterator[Trial]:
        symbols = [axis.symbol for axis in self._shapes.other_axes]
        if not symbols:
            return
        least = self._least(symbols)
        sizes = [size for size in edge_sizes(self._constants, least) if size <= _LARGEST_SIZE]
        elements, count = _ELEMENTS_FOR_SIZES, 0
        may_drop_rows = self._is_costly and self._batch > _COSTLY_ROWS and self._shapes.batched
        rows = {BATCH: _COSTLY_ROWS} if may_drop_rows and not self._shapes.own_batch else {}
        for number, size in enumerate(sizes[: 2 * _MAX_SIZE_TRIALS]):
            for choice in self._choices(symbols, size, sizes[number - 1], number):
                cost = self._growth * self._shapes.elements_at(self._sizes | choice)
                if cost > elements and count:
                    continue
                if trials := self._at(rows | choice) or (self._at(choice) if rows else []):
                    elements, count = elements - cost, count + 1
                    yield from trials
                    break
            if count == _MAX_SIZE_TRIALS:
                return

    def _choices(self, symbols: list[str], size: int, other: int, number: int) -> list[dict[str, int]]:
        """Sizes to try until some are accepted: unequal ones, which show more, then equal ones, then one axis alone."""
        turn = number % len(symbols)
        turned = symbols[turn:] + symbols[:turn]
        twins = [symbol for symbol in symbols if self._sizes[symbol] == self._sizes[turned[0]]]
        choices = [
            {symbol: other if place % 2 else size for place, symbol in enumerate(turned)} if number else {},
            dict.fromkeys(symbols, size),
            dict.fromkeys(twins, size),
            {turned[0]: size},
        ]
        return [choice for at, choice in enumerate(choices) if choice and choice not in choices[:at]]

    def _least(self, symbols: list[str]) -> int:
        """The least size that all axes can have at once, by bisection, or 1 if they cannot be equal."""
        refused, accepted = 0, max(self._sizes[symbol] for symbol in symbols) + 1
        size, is_found = 1, False
        while refused + 1 < accepted:
            if self._at(dict.fromkeys(symbols, size)):
                accepted, is_found = size, True
            else:
                refused = size
            size = (refused + accepted) // 2 if is_found else min(2 * size, accepted - 1)
        return accepted if is_found else 1

    def _on_empty_lists(self) -> Iterator[Trial]:
        """An input with a first axis of its own, beside the batch, is a list of boxes or edges that may be empty."""
        batched = self._shapes.batched
        for axis in self._shapes.other_axes if batched else ():
            if all(not at and name not in batched and not self._usages[name].offsets_into for name, at in axis.places):
                yield from self._record(f"{axis.symbol} at 0", self._batch, self._resized({axis.symbol: 0}))

    def _at_batch_sizes(self) -> Iterator[Trial]:
        """A graph that branches on its batch size has that size among its constants."""
        if not self._shapes.batched or self._shapes.own_batch or self._shapes.other_axes:
            return
        most = _ELEMENTS_FOR_SIZES * self._batch // _MAX_BATCH_TRIALS // _elements(self._feed)
        sizes = (size + step for size in self._constants.size_limits for step in (1, 0))
        for size in [size for size in sizes if size <= min(most, _LARGEST_SIZE)][:_MAX_BATCH_TRIALS]:
            yield from self._at({BATCH: size})

    def _on_the_example(self) -> Iterator[Trial]:
        example = self._reference.original.input_facts.example
        if not example or example.keys() != self._feed.keys():
            return
        given = {name: list(array.shape) for name, array in example.items()}
        sizes = self._shapes.axis_sizes(given)
        if self._shapes.at(sizes) == given:
            with contextlib.suppress(NothingRuns):
                yield trial_from_example(example, self._reference)


def _elements(tensors: Tensors) -> int:
    return sum(array.size for array in tensors.values())
