"""What a model remembers between calls, made explicit as pairs of an input and an output."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from modelkiln.contract.report import TensorSpec
from modelkiln.conversion.core.tensors import Array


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


def state_names(places: Iterable[str], taken: Collection[str] = ()) -> list[tuple[str, str]]:
    """An input's and an output's name for each of these variables or buffers, none of which is among `taken`."""
    pairs: list[tuple[str, str]] = []
    for place in places:
        stem = re.sub(r"[^\w.]+", ".", place.removesuffix(":0"), flags=re.ASCII).strip(".") or "value"
        while (pair := (f"state.{stem}", f"next_state.{stem}")) in pairs or any(name in taken for name in pair):
            stem += "_"
        pairs.append(pair)
    return pairs
