"""Inputs for a model, together with the original's outputs for them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from modelkiln.conversion.core.tensors import Tensors


@dataclass(frozen=True)
class Call:
    """One run of a model."""

    feed: Tensors
    expected: Tensors
    batch: int | None = None
    # Further examples, which fill the last batch of an original that takes only one batch size. It alone gets them.
    spare_rows: Tensors = field(default_factory=dict)

    @property
    def original_feed(self) -> Tensors:
        return self.feed | self.spare_rows

    @property
    def input_sizes(self) -> dict[str, list[int]]:
        return {name: list(array.shape) for name, array in self.feed.items()}


@dataclass(frozen=True)
class Trial:
    """A sequence of calls, from a model's first state. A model without state needs only one call."""

    description: str
    calls: Sequence[Call]
    is_from_samples: bool = False

    @property
    def first(self) -> Call:
        return self.calls[0]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for call in self.calls for array in (*call.feed.values(), *call.expected.values()))

    @property
    def feeds(self) -> list[Tensors]:
        return [call.feed for call in self.calls]

    @property
    def original_feeds(self) -> list[Tensors]:
        return [call.original_feed for call in self.calls]


def calls_of(trials: Iterable[Trial]) -> list[Call]:
    return [call for trial in trials for call in trial.calls]
