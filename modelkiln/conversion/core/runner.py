"""The interface of everything that can be run: an original, an ONNX model, a precision twin or an engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from modelkiln.conversion.core.tensors import Tensors


class Runner(Protocol):
    """A model that maps named arrays to named arrays. It may be made of any number of files and graphs."""

    def reset(self) -> None:
        """Forget whatever state earlier calls have left."""

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        """Make one call, and return the tensors with these names. Raises `RunError`."""


@dataclass(frozen=True)
class Intermediate:
    """A tensor inside a model."""

    name: str
    is_decisive: bool = False  # It feeds a ranking or a threshold, where a tie may fall either way.


@runtime_checkable
class Inspectable(Runner, Protocol):
    """A runner whose `run` also fetches intermediate tensors, and takes values for them in its feed."""

    def upstream_of(self, output: str) -> Sequence[Intermediate]:
        """The tensors before an output's last rankings, thresholds and activations, in the order computed."""


@dataclass(frozen=True)
class OutputsOnly:
    """A runner with its intermediate tensors hidden, to be compared with one that has none."""

    runner: Runner

    def reset(self) -> None:
        self.runner.reset()

    def run(self, feed: Tensors, names: Sequence[str]) -> Tensors:
        return self.runner.run(feed, names)


@runtime_checkable
class Perturbable(Runner, Protocol):
    """A runner with twins that round differently, which can show that rounding is the cause of a difference."""

    def with_rounding_noise(self) -> Runner:
        """A twin that adds noise of the size of rounding errors, anew in each run. Raises `RunError`."""

    def unoptimised(self) -> Runner:
        """A twin that runs node for node, with neither our optimisations nor the runtime's. Raises `RunError`."""

    def follows_a_decision(self, output: str) -> bool:
        """Whether an output depends on a ranking, a threshold or a rounding of real numbers."""
