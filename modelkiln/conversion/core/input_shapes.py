"""The shapes of the result's inputs, and their free axes."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from modelkiln.contract.errors import ModelkilnError
from modelkiln.contract.options import InputOption, Options
from modelkiln.contract.report import Dimension, TensorSpec
from modelkiln.conversion.core.names import match_name
from modelkiln.conversion.core.state import State, total_of
from modelkiln.conversion.core.tensors import BATCH, Tensors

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
class Axis:
    """A free axis. Its symbol is its identity: it has one size in all of its places."""

    symbol: str
    places: tuple[tuple[str, int], ...]  # Each is an input and a position in its shape.
    saved_size: int | None = None  # The size at which the upload has fixed it, if the caller has freed it.

    def size_in(self, sizes: Mapping[str, Sequence[int]]) -> int | None:
        """Its size when inputs have these shapes, or None if it is in none of them."""
        return next((sizes[name][position] for name, position in self.places if name in sizes), None)


@dataclass(frozen=True)
class InputShapes:
    """The shapes of the result's inputs, and how its batch relates to the original's."""

    shapes: dict[str, list[int | str]]
    # Set where the original only takes this batch size, but `shapes` has BATCH.
    own_batch: int | None = None
    # The size to fix the batch at, once it is shown to be free.
    new_batch: int | None = None
    # The caller's own word for BATCH.
    batch_symbol: str = BATCH
    # For each symbol that stands for a size which the upload has fixed: that size.
    saved_sizes: dict[str, int] = field(default_factory=dict)
    # The further inputs that are fed back. No trial chooses their values or their sizes.
    state: Sequence[State] = ()
    history_mask: str | None = None  # As in `Signature`. `shapes` has its size in a first call.

    @cached_property
    def axes(self) -> dict[str, Axis]:
        """The free axes by symbol, the batch among them."""
        places = defaultdict(list)
        for name, shape in self.shapes.items():
            for position, size in enumerate(shape):
                if isinstance(size, str):
                    places[size].append((name, position))
        return {symbol: Axis(symbol, tuple(own), self.saved_sizes.get(symbol)) for symbol, own in places.items()}

    @property
    def other_axes(self) -> list[Axis]:
        """The free axes other than the batch."""
        return [axis for axis in self.axes.values() if axis.symbol != BATCH]

    @property
    def batch_axes(self) -> dict[str, int]:
        return {name: shape.index(BATCH) for name, shape in self.shapes.items() if BATCH in shape}

    @property
    def is_a_stream(self) -> bool:
        """Whether the model has state, and its calls are all alike. A decoder's first call is its prompt."""
        return bool(self.state) and not self.history_mask

    @property
    def batched(self) -> list[str]:
        return list(self.batch_axes)

    @property
    def free_sizes(self) -> dict[str, int]:
        """A likely size for each axis but the batch."""
        return {axis.symbol: axis.saved_size or _ANY_FREE_SIZE for axis in self.other_axes}

    def at(self, axis_sizes: Mapping[str, int]) -> dict[str, list[int]]:
        """The inputs' shapes when the free axes have these sizes."""
        return {
            name: [axis_sizes[size] if isinstance(size, str) else size for size in shape]
            for name, shape in self.shapes.items()
        }

    def elements_at(self, axis_sizes: Mapping[str, int]) -> int:
        """The number of values in all the inputs when the free axes have these sizes."""
        return sum(math.prod(shape) for shape in self.at(axis_sizes).values())

    def axis_sizes(self, sizes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """The size of each free axis that occurs in these input shapes."""
        return {symbol: size for symbol, axis in self.axes.items() if (size := axis.size_in(sizes)) is not None}

    def with_batch(self, size: int | str) -> dict[str, list[int | str]]:
        return {name: [size if entry == BATCH else entry for entry in shape] for name, shape in self.shapes.items()}

    def with_state_as_inputs(self) -> "InputShapes":
        """All the inputs of the result's graph."""
        shapes = self.shapes | {piece.input: list(piece.shape) for piece in self.state}
        if mask := self.history_mask:
            shapes[mask] = [*shapes[mask][:-1], total_of("sequence")]
        return replace(self, shapes=shapes, state=(), history_mask=None)

    def first_state(self, feed: Tensors) -> Tensors:
        """The state inputs for a first call with this feed."""
        sizes = self.axis_sizes({name: array.shape for name, array in feed.items()})
        return {piece.input: piece.first_value(sizes) for piece in self.state}

    def with_sizes(self, axis_sizes: Mapping[str, int]) -> "InputShapes":
        """The same inputs with these axes fixed."""
        fixed = {
            name: [axis_sizes.get(size, size) if isinstance(size, str) else size for size in shape]
            for name, shape in self.shapes.items()
        }
        state = [piece.with_batch(axis_sizes.get(BATCH, BATCH)) for piece in self.state]
        return replace(self, shapes=fixed, state=state)

    def take(self, feed: Tensors, rows: Sequence[int]) -> Tensors:
        """These examples of a feed."""
        return feed | {name: feed[name].take(rows, axis) for name, axis in self.batch_axes.items()}

    def unchanged(self) -> "InputShapes":
        """The same inputs at the original's own batch size."""
        if not self.own_batch:
            return self
        return replace(self.with_sizes({BATCH: self.own_batch}), own_batch=None, new_batch=None, batch_symbol=BATCH)


def asked_inputs(inputs: list[TensorSpec], options: Options) -> dict[str, InputOption]:
    return {match_name(entry.name, [spec.name for spec in inputs], "input"): entry for entry in options.inputs}


def normal_dtype(typed: str) -> str:
    return _DTYPE_ALIASES.get(typed, typed)


def batch_axis(spec: TensorSpec, asked: InputOption | None, usual: Mapping[str, int]) -> int:
    """An input's batch axis: where the caller or the model wrote "batch", else where the source expects it."""
    shapes = (asked.shape if asked else None, spec.shape)
    return next((shape.index(BATCH) for shape in shapes if shape and BATCH in shape), usual.get(spec.name, 0))


def cannot_become(name: str, own: Sequence[Dimension], asked: Sequence[Dimension], why: str) -> ModelkilnError:
    return ModelkilnError(
        "invalid_options",
        f"{name} has the shape {list(own)}, and cannot become {list(asked)}: {why.rstrip('.')}.",
        "Leave its shape out, or change only the sizes that the model does not depend on.",
        suggested_options=[{"inputs": [{"name": name, "shape": list(own)}]}],
    )
