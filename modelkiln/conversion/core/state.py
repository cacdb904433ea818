"""What a model remembers between calls, made explicit as pairs of an input and an output."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.tensors import BATCH, Array


@dataclass(frozen=True)
class State:
    """One piece of state in the result. The original keeps its own, and is never given this one's first value."""

    input: str
    output: str
    initial: Array  # As saved in the model. It has one row where `shape` has the batch.
    # A symbol stands for a size that differs between calls, and BATCH for one that follows a free batch.
    shape: Sequence[int | str]
    batch_axis: int = 0  # Where its rows would be, if a fixed batch is freed.

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(name=self.input, dtype=self.initial.dtype.name, shape=list(self.shape))

    @property
    def output_spec(self) -> TensorSpec:
        return TensorSpec(name=self.output, dtype=self.spec.dtype, shape=list(after_a_call(self.shape, BATCH)))

    @property
    def grows(self) -> bool:
        return any(isinstance(size, str) and size != BATCH for size in self.shape)

    def with_batch(self, size: int | str) -> "State":
        return replace(self, shape=[size if entry == BATCH else entry for entry in self.shape])

    def first_value(self, axis_sizes: Mapping[str, int]) -> Array:
        """The saved value, with its first row repeated along each axis that the caller's inputs decide."""
        array = self.initial
        for axis, size in enumerate(self.shape):
            if size in axis_sizes or (isinstance(size, int) and size != array.shape[axis]):
                array = array.take([0] * (size if isinstance(size, int) else axis_sizes[size]), axis)
        return array


def after_a_call(shape: Sequence[int | str], batch_symbol: str) -> list[int | str]:
    """The shape of a state's output. An axis that grows has another size there than in the input."""
    return [size if isinstance(size, int) or size == batch_symbol else total_of(size) for size in shape]


def total_of(symbol: str) -> str:
    """The symbol for a length that counts the earlier calls and this one."""
    return f"total_{symbol.removeprefix('past_')}"


def state_names(places: Iterable[str], taken: Collection[str] = ()) -> list[tuple[str, str]]:
    """An input's and an output's name for each of these variables or buffers, none of which is among `taken`.

    Both have one stem, since Triton pairs inputs with outputs by sorting their names.
    """
    pairs: list[tuple[str, str]] = []
    for place in places:
        stem = re.sub(r"[^\w.]+", ".", place.removesuffix(":0"), flags=re.ASCII).strip(".") or "value"
        while (pair := (f"state.{stem}", f"next_state.{stem}")) in pairs or any(name in taken for name in pair):
            stem += "_"
        pairs.append(pair)
    return pairs
