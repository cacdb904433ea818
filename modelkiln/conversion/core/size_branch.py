"""The input sizes at which a model's code takes a branch that its export lacks."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class SizeBranch:
    """A branch that goes the other way near `size`, when the free axes have the sizes in `grown` and `held`."""

    place: str
    size: int
    grown: Mapping[str, int]  # By symbol: the axes that have to change from the traced example's sizes.
    held: Mapping[str, int]  # Further axes that the condition reads, as of an area, at that example's sizes.
