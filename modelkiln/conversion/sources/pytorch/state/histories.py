"""Call a model several times in a row, at several sizes, and note what it keeps."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.errors import RunError
from modelkiln.conversion.core.tensors import BATCH, Array, Tensors, tiled
from modelkiln.conversion.sources.pytorch.memory import Contents, Memory

Feed = Sequence[torch.Tensor]
Step = Callable[[Feed], Tensors]  # One call, which keeps what it changes. Raises `RunError`.

_CALLS = 3
_SMALL_SIZES = (1, 2, 4, 8)  # A history of limited length is full after one long call, and not after a short one.
_RARE_SCALES = (1e4, 0.0)  # A model may add to a history only when a signal is loud, or silent.


@dataclass(frozen=True)
class History:
    """Consecutive calls from the saved state: what each took, returned and left behind."""

    batch: int | None
    feeds: Sequence[Feed]
    results: list[Tensors]
    contents: list[Contents]


class Histories:
    """A model's histories. The first is on the examples, and each other has random values or another free size."""

    def __init__(self, memory: Memory, step: Step, inputs: Sequence[TensorSpec], examples: Feed) -> None:
        self._memory, self._step, self._inputs, self._examples = memory, step, inputs, examples
        self._random = torch.Generator().manual_seed(0)
        is_named = any(BATCH in (spec.shape or ()) for spec in inputs)
        self._symbols = [_symbols(spec, is_batch_named=is_named) for spec in inputs]
        sizes = {
            symbol: size
            for symbols, example in zip(self._symbols, examples, strict=True)
            for symbol, size in zip(symbols, example.shape, strict=True)
            if symbol is not None
        }
        self.batch = sizes.get(BATCH, next((len(example) for example in examples if example.dim()), None))
        self.has_free_batch = False
        self.all = [self._record(self.batch, [examples] * _CALLS), *self._first_that_runs(None, [0])]
        for symbol, size in sizes.items():
            larger = list(self._first_that_runs(symbol, [size + 1, 2 * size]))
            self.has_free_batch |= symbol == BATCH and bool(larger)
            if symbol != BATCH or larger:  # One row may only broadcast to the rows of the state.
                self.all += [*larger, *self._first_that_runs(symbol, [each for each in _SMALL_SIZES if each < size])]
        for scale in _RARE_SCALES:  # These show only shapes, since rounding may decide their results.
            feeds = [[x * scale if x.is_floating_point() else x for x in self._drawn()] for _ in range(_CALLS)]
            self.all.append(replace(self._record(self.batch, feeds), results=[]))

    def usable_inputs(self) -> list[TensorSpec]:
        """The inputs, with the batch fixed if the model runs at no other size than that of its state."""
        if self.has_free_batch:
            return list(self._inputs)
        shapes = (
            [self.batch if symbol == BATCH else size for symbol, size in zip(symbols, spec.shape or (), strict=True)]
            for symbols, spec in zip(self._symbols, self._inputs, strict=True)
        )
        return [spec.model_copy(update={"shape": shape}) for spec, shape in zip(self._inputs, shapes, strict=True)]

    def are_repeated_from(self, start: Callable[[int | None], Contents]) -> bool:
        """Whether every call returns the same if the first finds what `start` gives for its batch."""
        try:
            for history in self.all:
                self._memory.restore()
                self._memory.assign(start(history.batch))
                for feed, results in zip(history.feeds, history.results, strict=False):
                    if not are_close(results, self._step([each.clone() for each in feed])):
                        return False
        except RunError:
            return False
        finally:
            self._memory.restore()
        return True

    def _first_that_runs(self, symbol: Hashable, sizes: Sequence[int]) -> Iterator[History]:
        for size in sizes:
            feeds = [self._drawn(symbol, size) for _ in range(_CALLS)]
            if (history := self._record(size if symbol == BATCH else self.batch, feeds)).results:
                yield history
                return

    def _drawn(self, resized: Hashable = None, size: int = 0) -> Feed:
        feed = []
        for symbols, example in zip(self._symbols, self._examples, strict=True):
            pairs = zip(symbols, example.shape, strict=True)
            shape = [size if symbol is not None and symbol == resized else own for symbol, own in pairs]
            if example.is_floating_point():
                feed.append(torch.randn(shape, generator=self._random).to(example.dtype))
            else:
                feed.append(torch.from_numpy(np.array(tiled(example.numpy(), shape))))
        return feed

    def _record(self, batch: int | None, feeds: Sequence[Feed]) -> History:
        """It ends at a call that the model refuses, as when a cache of fixed size is full."""
        history = History(batch, feeds, [], [])
        self._memory.restore()
        with contextlib.suppress(RunError):
            for feed in feeds:
                history.results.append(self._step([each.clone() for each in feed]))
                history.contents.append(self._memory.current())
        self._memory.restore()
        return history


def _symbols(spec: TensorSpec, *, is_batch_named: bool) -> list[Hashable]:
    """What tells each free axis from the others, and None for a fixed one."""
    return [
        None if isinstance(size, int) else BATCH if axis == 0 and not is_batch_named else size or (spec.name, axis)
        for axis, size in enumerate(spec.shape or ())
    ]


def are_close(results: Tensors, others: Tensors) -> bool:
    """Whether they differ at most by rounding, as between one row that broadcasts and several equal ones."""
    return results.keys() == others.keys() and all(
        array.shape == others[name].shape and np.allclose(array, others[name], 0, _rounding(array), equal_nan=True)
        for name, array in results.items()
    )


def _rounding(array: Array) -> float:
    if array.dtype.kind != "f":
        return 0
    return max(1e-5, 2 * float(np.finfo(array.dtype).eps)) * float(np.abs(array[np.isfinite(array)]).max(initial=0))
