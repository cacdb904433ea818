"""The validated model at full precision, where it stands for the original in making and judging a reduced one."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice

import onnx_ir as ir

from modelkiln.conversion.check.reference import Pin
from modelkiln.conversion.check.results import CallInTrial
from modelkiln.conversion.core import onnx_files
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.input_shapes import InputShapes
from modelkiln.conversion.core.onnx_runner import OnnxRunner
from modelkiln.conversion.core.state_loop import StateLoop, replay
from modelkiln.conversion.core.tensors import Tensors
from modelkiln.conversion.core.trial import Call, Trial


class FullModel:
    """A source of further trials, and of the state that goes with a call. It is loaded when first needed."""

    def __init__(self, model: ir.Model, shapes: InputShapes, pins: Sequence[Pin], seconds: float) -> None:
        self._model, self._shapes, self._pins, self._seconds = model, shapes, pins, seconds

    @cached_property
    def _loop(self) -> StateLoop:
        return StateLoop(OnnxRunner(onnx_files.save_draft(self._model), self._seconds).run, self._shapes)

    def trials(self, sequences: Iterable[Sequence[Tensors]], names: list[str], description: str) -> list[Trial]:
        """A trial for each sequence of samples, up to the first call that the model refuses."""
        trials, axes = [], self._shapes.batch_axes
        for sequence in sequences:
            feeds, calls = [Pin.applied(self._pins, feed) for feed in sequence], list[Call]()
            batch = next((feeds[0][name].shape[axis] for name, axis in axes.items()), None)
            with contextlib.suppress(RunError):
                results = replay(self._loop, feeds, names)
                calls.extend(Call(feed, expected, batch) for feed, expected in zip(feeds, results, strict=True))
            trials += [Trial(description, calls, is_from_samples=True)] if calls else []
        if not self._shapes.state:
            vars(self).pop("_loop", None)  # Nothing else needs it, and it holds a copy of the weights.
        return trials

    def graph_feeds(self, sequences: Iterable[Sequence[Tensors]]) -> Iterator[Tensors]:
        """Each call's feed with the state that it meets at full precision, up to the first that the model refuses."""
        for feeds in sequences:
            with contextlib.suppress(RunError):
                yield from self._loop.graph_feeds(feeds) if self._shapes.state else feeds

    def graph_feed_at(self, place: CallInTrial) -> Tensors:
        return next(islice(self.graph_feeds([place.trial.feeds]), place.position, None))
