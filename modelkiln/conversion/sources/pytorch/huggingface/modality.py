"""One kind of input of a Hugging Face model: text, pictures or sound."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from modelkiln.contract.edits import Edit
from modelkiln.conversion.core.original import PreparedFeed
from modelkiln.conversion.core.tensors import Tensors


class Modality(Protocol):
    """A maker of some of a model's inputs. The first axis of each counts examples."""

    name: str  # For the symbol of that axis, where it is not the batch.

    @property
    def axes(self) -> Mapping[str, Sequence[str | None]]:
        """By input, the symbol of each later axis that the model may leave free."""

    @property
    def usual_sizes(self) -> Mapping[str, int]:
        """By symbol, what to fix those axes at if the export is wrong while they are free."""

    def usual(self) -> Tensors:
        """One or two examples at sizes that the model is sure to take."""

    def at_other_sizes(self) -> Iterator[Tensors]:
        """Feeds that show which sizes are free, best for tracing first: small, odd and unequal."""

    def trials(self, is_free: bool) -> list[PreparedFeed]:
        """The feeds to check with. The second is small, and has several rows and any padding."""

    def doubts(self) -> list[Edit]:
        """Warnings about what those feeds do not reach, or have to avoid."""
