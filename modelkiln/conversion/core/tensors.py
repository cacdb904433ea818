"""The types of tensors and shapes as they pass between modules."""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]  # Strings are object arrays of `str`.
Shapes = Mapping[str, Sequence[int | str]]  # By input. A string is the symbol of a free axis.

BATCH = "batch"


def probe_name(intermediate: str) -> str:
    """The name of the extra output that exposes an intermediate tensor in an exported model."""
    return f"modelkiln.probe/{intermediate}"
