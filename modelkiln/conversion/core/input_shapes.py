"""The shapes that the result's inputs get, from the original's and the caller's options."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import InputOption, Options
from modelkiln.contract.report import Dimension, TensorSpec
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.passes.shape_inference import BATCH
from modelkiln.conversion.sources.interface import Source, Tensors

_DTYPE_ALIASES = {
    "float": "float32",
    "fp32": "float32",
    "half": "float16",
    "double": "float64",
    "long": "int64",
    "str": "string",
}
_ANY_FREE_SIZE = 224


@dataclass(frozen=True)
class InputShapes:
    shapes: dict[str, list[int | str]]
    # Set where the original only takes this batch size, but `shapes` has BATCH.
    own_batch: int | None = None
    # The size to fix the batch at, once it is shown to be free.
    new_batch: int | None = None
    # The caller's own word for BATCH.
    batch_symbol: str = BATCH
    # For each symbol that stands for a size which the upload has fixed: that size.
    saved_sizes: dict[str, int] = field(default_factory=dict)

    @property
    def batch_axes(self) -> dict[str, int]:
        return {name: shape.index(BATCH) for name, shape in self.shapes.items() if BATCH in shape}

    @property
    def batched(self) -> list[str]:
        return list(self.batch_axes)

    @property
    def free_sizes(self) -> dict[str, int]:
        """A likely size for each symbol but the batch."""
        symbols = (size for shape in self.shapes.values() for size in shape if isinstance(size, str) and size != BATCH)
        return {symbol: self.saved_sizes.get(symbol, _ANY_FREE_SIZE) for symbol in symbols}

    def with_batch(self, size: int | str) -> dict[str, list[int | str]]:
        return {name: [size if entry == BATCH else entry for entry in shape] for name, shape in self.shapes.items()}

    def take(self, feed: Tensors, rows: Sequence[int]) -> Tensors:
        """These examples of a feed."""
        return feed | {name: feed[name].take(rows, axis) for name, axis in self.batch_axes.items()}

    def unchanged(self) -> "InputShapes":
        """The same inputs at the original's own batch size."""
        return InputShapes(self.with_batch(self.own_batch), saved_sizes=self.saved_sizes) if self.own_batch else self


def asked_inputs(inputs: list[TensorSpec], options: Options) -> dict[str, InputOption]:
    return {match_name(entry.name, [spec.name for spec in inputs], "input"): entry for entry in options.inputs}


def normal_dtype(typed: str) -> str:
    return _DTYPE_ALIASES.get(typed, typed)


def batch_axis(spec: TensorSpec, asked: InputOption | None, usual: Mapping[str, int]) -> int:
    """Where the caller or the model wrote "batch", else where the source expects it."""
    shapes = (asked.shape if asked else None, spec.shape)
    return next((shape.index(BATCH) for shape in shapes if shape and BATCH in shape), usual.get(spec.name, 0))


def plan_shapes(source: Source, options: Options) -> tuple[InputShapes, bool]:
    """The shapes to try for, and whether the caller insists on a change of batch in them."""
    shapes, insisted = _Planner(source, options).plan()
    saved_sizes = {
        size: saved
        for name, saved_shape in source.traits.saved_shapes.items()
        for size, saved in zip(shapes.shapes[name], saved_shape, strict=True)
        if isinstance(size, str) and size != BATCH and isinstance(saved, int)
    }
    return replace(shapes, saved_sizes=saved_sizes), insisted


class _Planner:
    def __init__(self, source: Source, options: Options) -> None:
        inputs, asked = source.inputs, asked_inputs(source.inputs, options)
        self._outputs, self._dynamic_batch = source.outputs, options.dynamic_batch
        self._axes = {spec.name: batch_axis(spec, asked.get(spec.name), source.traits.batch_axes) for spec in inputs}
        # The size along each input's batch axis: as the original has it, and as the caller gave it.
        self._own = {spec.name: self._along_the_batch(spec.name, spec.shape) for spec in inputs if spec.shape}
        self._asked = {name: self._along_the_batch(name, entry.shape) for name, entry in asked.items() if entry.shape}
        self._symbol = _batch_symbol(inputs, [*self._asked.values()], [*self._own.values()])
        self._shapes = {
            spec.name: _merged(spec, asked.get(spec.name), self._axes[spec.name], self._symbol) for spec in inputs
        }

    def _along_the_batch(self, name: str, shape: Sequence[Dimension]) -> Dimension:
        return shape[min(self._axes[name], len(shape) - 1)]

    def plan(self) -> tuple[InputShapes, bool]:
        own, asked = self._own, self._asked
        changed = [
            (size, wanted)
            for name, wanted in asked.items()
            if isinstance(size := own.get(name), int) and size != wanted
        ]
        if changed:
            return self._at_another_batch(*changed[0]), True
        own_batch = self._fixed_batch()
        if self._dynamic_batch is True:
            return (self._freed(own_batch), True) if own_batch else (self._with_free_batch(), False)
        if own_batch and self._dynamic_batch == "auto" and self._may_have_rows(own_batch):
            is_pinned = any(size == own_batch for size in asked.values())
            if not is_pinned:
                return self._freed(own_batch), False
        planned = InputShapes(self._shapes, batch_symbol=self._symbol)
        # A size for one input's free batch is a size for all that share it.
        pinned = [size for name, size in asked.items() if isinstance(size, int) and not isinstance(own.get(name), int)]
        return InputShapes(planned.with_batch(pinned[0])) if pinned else planned, False

    def _at_another_batch(self, own_batch: int, wanted: Dimension) -> InputShapes:
        if any(size != wanted for name, size in self._asked.items() if self._own.get(name) == own_batch):
            message = "`inputs` gives different batch sizes to inputs that share one."
            raise ModelkilnError("invalid_options", message, "Give them all the same batch size.")
        new_batch = wanted if isinstance(wanted, int) and self._dynamic_batch is not True else None
        return replace(self._freed(own_batch), new_batch=new_batch, batch_symbol=self._symbol)

    def _with_free_batch(self) -> InputShapes:
        free = InputShapes(self._with_batch_in(list(self._asked)), batch_symbol=self._symbol)
        if not free.batched:
            message = f"No input has a batch to free: their shapes are {listed(map(str, self._shapes.values()))}."
            raise ModelkilnError("invalid_options", message, "Leave `dynamic_batch` out.")
        return free

    def _fixed_batch(self) -> int | None:
        """That of the input with the most dimensions, unless some input's batch is free already."""
        if not self._own or any(not isinstance(size, int) for size in self._own.values()):
            return None
        main = max(self._own, key=lambda name: len(self._shapes[name]))
        size = self._own[main]
        return size if isinstance(size, int) and len(self._shapes[main]) > 1 else None

    def _may_have_rows(self, own_batch: int) -> bool:
        shapes = [spec.shape for spec in self._outputs]
        return any(
            shape is None or any(not isinstance(size, int) or size % own_batch == 0 for size in shape)
            for shape in shapes
        )

    def _freed(self, own_batch: int) -> InputShapes:
        return InputShapes(
            self._with_batch_in([name for name, size in self._own.items() if size == own_batch]), own_batch
        )

    def _with_batch_in(self, names: list[str]) -> dict[str, list[int | str]]:
        return {
            name: [BATCH if name in names and axis == self._axes[name] else size for axis, size in enumerate(shape)]
            for name, shape in self._shapes.items()
        }


def _batch_symbol(inputs: list[TensorSpec], asked: list[Dimension], own: list[Dimension]) -> str:
    """The caller's word for the batch, else the model's own."""
    named = [BATCH] if any(BATCH in (spec.shape or ()) for spec in inputs) else own
    return next((size for size in (*asked, *named) if isinstance(size, str)), BATCH)


def _merged(spec: TensorSpec, asked: InputOption | None, batch_at: int, batch_symbol: str) -> list[int | str]:
    if asked and asked.dtype and normal_dtype(asked.dtype) != spec.dtype:
        message = f"{spec.name} is {spec.dtype}, and cannot become {asked.dtype}."
        raise ModelkilnError("invalid_options", message, "Leave `dtype` out, and cast the data before feeding it.")
    shape = asked.shape if asked and asked.shape is not None else spec.shape
    if shape is None:
        raise ModelkilnError(
            "needs_options",
            f"The files do not say what shape the input {spec.name} has.",
            f'Give it, with -1 for a free dimension: {{"inputs": [{{"name": "{spec.name}", "shape": [-1, 28, 28]}}]}}.',
        )
    own = spec.shape if spec.shape is not None else shape
    if len(own) != len(shape):
        raise cannot_become(spec.name, own, shape, "the number of dimensions cannot change")
    sizes = [size if axis == batch_at else size or own[axis] for axis, size in enumerate(shape)]
    stem = re.sub(r"\W+", "_", spec.name.removesuffix(":0"))
    named = [BATCH if size == batch_symbol else size or f"{stem}_dim{axis}" for axis, size in enumerate(sizes)]
    is_one_image = len(sizes) == 3 and sizes[2] == 3 and not any(isinstance(size, int) for size in sizes[:2])
    if sizes[batch_at : batch_at + 1] == [None] and not is_one_image:
        named[batch_at] = BATCH
    return named


def cannot_become(name: str, own: Sequence[Dimension], asked: Sequence[Dimension], why: str) -> ModelkilnError:
    return ModelkilnError(
        "invalid_options",
        f"{name} has the shape {list(own)}, and cannot become {list(asked)}: {why.rstrip('.')}.",
        "Leave its shape out, or change only the sizes that the model does not depend on.",
        suggested_options=[{"inputs": [{"name": name, "shape": list(own)}]}],
    )
