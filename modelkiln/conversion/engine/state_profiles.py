"""Add a model's state to an engine's profile, with trials that take that state through its range."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import Profile, ShapeRange
from modelkiln.conversion.build.validated_model import ValidatedModel
from modelkiln.conversion.check.continuation import after_a_prompt
from modelkiln.conversion.check.reference import Reference
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.state import State
from modelkiln.conversion.core.tensors import BATCH, Array, Tensors, tiled
from modelkiln.conversion.core.trial import Trial

_USUAL_CONTEXT = 1024
_UNTRIED_GROWTH = 512  # For a model that cannot be run, and so shows no size.


class StateProfile:
    """The ranges of one profile's state, and of a decoder's mask. `given` is the caller's profile."""

    def __init__(
        self, reference: Reference, result: ValidatedModel, shape_inputs: Collection[str], given: Profile
    ) -> None:
        self._reference, self._shapes, self._runner = reference, result.shapes, result.runner
        self._mask, self._shape_inputs = result.shapes.history_mask, shape_inputs
        own = {self._mask, *(piece.input for piece in result.shapes.state)}
        self._given = {name: span for name, span in given.items() if name in own}
        self.of_the_other_inputs = {name: span for name, span in given.items() if name not in own}
        self.decisions: list[str] = []
        if self._mask and (caches := [name for name in self._given if name != self._mask]):
            message = f"The range of {listed(caches, limit=4)} follows from that of {self._mask}."
            hint = (
                f"Leave the cache out of `tensorrt.profiles`, and give {self._mask} the longest context as its `max`."
            )
            raise ModelkilnError("invalid_options", message, hint)

    def added_to(self, profile: Profile, trials: list[Trial]) -> tuple[Profile, list[Trial]]:
        """The whole profile and its trials, from those of the other inputs."""
        if not self._shapes.state:
            return profile, trials
        limits = {name: span for name, span in profile.items() if name != self._mask}
        if self._mask and trials:
            trials = [*trials, self._whole_context(trials[0], profile[self._mask])]
        seen: list[Tensors] = []
        for number, trial in enumerate(trials := list(trials)):
            with contextlib.suppress(RunError):  # The trial then stays whole, and the comparison fails on it.
                seen += (states := list(self._states_within(trial, limits | self._given)))
                trials[number] = replace(trial, calls=trial.calls[: len(states)])
        context = self._context(trials)
        points = {
            point: self._shapes.axis_sizes({name: getattr(span, point) for name, span in profile.items()})
            for point in ("min", "opt", "max")
        }
        spans = {piece.input: self._span(piece, points, seen, context) for piece in self._shapes.state}
        whole = profile | {name: span for name, span in spans.items() if span}
        if mask := self._mask:
            # TensorRT wants the shapes at each point to fit together, so the mask's is the sum of the other two.
            low, best, high = profile[mask].min, profile[mask].opt, profile[mask].max
            whole[mask] = ShapeRange(min=low, opt=[best[0], best[1] + context // 2], max=[high[0], high[1] + context])
            self.decisions.append(
                f"The engine's cache holds up to {context} tokens. To change that, set a profile's `max` for {mask}."
            )
            return whole, trials
        if growing := [piece.input for piece in self._shapes.state if piece.grows and piece.input not in self._given]:
            ranges = listed(f"{name} up to {whole[name].max}" for name in growing)
            self.decisions.append(
                f"The engine takes {ranges}, the most that the state grew to in the trials. "
                "Set `tensorrt.profiles` to allow more."
            )
        return whole | self._given, trials

    def _context(self, trials: Sequence[Trial]) -> int:
        """The most tokens that a decoder has taken in one trial."""
        lengths = (trial.calls[-1].feed[self._mask].shape[-1] for trial in trials if self._mask)
        return max(lengths, default=self._wanted_context())

    def _wanted_context(self) -> int:
        return self._given[self._mask].max[-1] if self._mask in self._given else _USUAL_CONTEXT

    def _whole_context(self, smallest: Trial, lengths: ShapeRange) -> Trial:
        """The smallest batch, fed the longest pieces until the context is full or the model has no further position."""
        first, least, longest = self._reference.padded(smallest.first.original_feed), lengths.min[1], lengths.max[1]
        best, taken, refused = smallest, 0, self._wanted_context() + 1
        total = refused - 1
        while taken < total:
            whole, rest = divmod(max(total - least, 0), longest)
            length, *counts = [*[longest] * whole, *[rest] * (rest >= least), least]
            prompt = {name: tiled(array, [len(array), length]) for name, array in first.items()}
            feeds = [prompt, *after_a_prompt(prompt, self._shapes, counts)]
            trial = self._reference.record_calls("the profile's longest context", smallest.first.batch or 1, feeds)
            best, taken, refused = (trial, total, refused) if len(trial.calls) == len(feeds) else (best, taken, total)
            total = (taken + refused) // 2
        return best

    def _states_within(self, trial: Trial, limits: Profile) -> Iterator[Tensors]:
        """The state before each call, for as long as the calls stay within these ranges. The first always counts."""
        assert self._runner
        free = {name for axis in self._shapes.with_state_as_inputs().axes.values() for name, _ in axis.places}
        sized = {name: span for name, span in limits.items() if name in free}  # Any other range is of values.
        for number, feed in enumerate(self._runner.loop.graph_feeds(trial.feeds)):
            if number and not all(_fits(feed[name].shape, span, name == self._mask) for name, span in sized.items()):
                return
            yield {
                piece.input: _outline(feed[piece.input], piece.input in self._shape_inputs)
                for piece in self._shapes.state
            }

    def _span(
        self, piece: State, points: Mapping[str, Mapping[str, int]], seen: Sequence[Tensors], context: int
    ) -> ShapeRange | None:
        arrays = [state[piece.input] for state in seen]
        if piece.input in self._shape_inputs and arrays:
            values = np.reshape(arrays, (len(arrays), -1))
            low, high = values.min(0).tolist(), values.max(0).tolist()
            return ShapeRange(min=low, opt=low, max=high) if min(low) >= 0 else None
        shape = piece.with_batch(self._shapes.new_batch or BATCH).shape
        if all(isinstance(size, int) for size in shape):
            return None
        by_axis = []
        for axis, size in enumerate(shape):
            if isinstance(size, int) or size == BATCH:
                by_axis.append([size if isinstance(size, int) else sizes[BATCH] for sizes in points.values()])
                continue
            first = piece.initial.shape[axis]
            sizes = [array.shape[axis] for array in arrays] or [first, first + _UNTRIED_GROWTH]
            # A sliding window's cache never reaches the bound that the others need, which does it no harm.
            least, most = (0, context) if self._mask else (min(sizes), max(sizes))
            by_axis.append([least, (least + most) // 2, most])
        return ShapeRange(**{point: [sizes[at] for sizes in by_axis] for at, point in enumerate(points)})


def _fits(shape: Sequence[int], span: ShapeRange, has_no_least: bool) -> bool:
    return all(
        (has_no_least or low <= size) and size <= high
        for size, low, high in zip(shape, span.min, span.max, strict=False)
    )


def _outline(array: Array, with_values: bool) -> Array:
    """An array of the same shape that takes no memory, unless its values are needed."""
    return array if with_values else np.broadcast_to(0, array.shape)
