"""Records of the nodes that behave otherwise in training. Analysis finds them, and each side treats them its way."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from modelkiln.conversion.core.tensors import Array


@dataclass(frozen=True)
class Dropout:
    """One dropout, in any of the forms that TensorFlow has written it."""

    node: str  # Its last node.
    source: str  # The tensor that it is applied to.
    mask: str  # The node that turns noise into the choice of what to keep.
    amount: str  # The tensor that says how much to drop.
    amount_when_off: float  # 1 for a keep probability, 0 for a drop rate.
    is_scaled: bool  # Whether it divides by exactly the share that it keeps, so that its mean is its source.


@dataclass(frozen=True)
class BatchStatistic:
    """A fused normalisation with its mean and variance, or one statistic that the graph computes by itself."""

    node: str
    variables: tuple[str, ...]  # Those that hold its moving averages; none if the graph keeps none.
    kept_axes: tuple[int, ...] = ()  # The axes that it has been reduced over, if it keeps them with a size of 1.


@dataclass(frozen=True)
class Updates:
    """The writes to variables that belong to each call, though the outputs do not run them."""

    ordered: Sequence[str] = ()  # The graph says when they run.
    afterwards: Sequence[str] = ()  # They run once everything has been computed.

    @property
    def nodes(self) -> list[str]:
        return [*self.ordered, *self.afterwards]


@dataclass(frozen=True)
class InferenceSettings:
    """All that distinguishes inference from training in one graph."""

    values: Mapping[str, Array]  # The switches and the caller's constants, by node.
    dropouts: Sequence[Dropout]  # Those that are wired in, and that no value switches off.
    batch_norms: Sequence[BatchStatistic]  # Those that change to their moving statistics.
    moving_averages: Collection[str]  # Variables that inference must not update.
    updates: Updates = Updates()
    state: Collection[str] = ()  # The variables that one call leaves to the next.
    initialisers: Mapping[str, str] = field(default_factory=dict)  # The node that fills each unsaved variable.
