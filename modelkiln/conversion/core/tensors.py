"""The types of tensors and shapes as they pass between modules."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]  # Strings are object arrays of `str`.
Shapes = Mapping[str, Sequence[int | str]]  # By input. A string is the symbol of a free axis.

MOST_ELEMENTS = 2**31  # In one input.
BATCH = "batch"


def probe_name(intermediate: str) -> str:
    """The name of the extra output that exposes an intermediate tensor in an exported model."""
    return f"modelkiln.probe/{intermediate}"


def tiled(array: Array, shape: Sequence[int]) -> Array:
    """An array cut or repeated to this shape."""
    for axis, size in enumerate(shape):
        array = array.take(np.arange(size), axis, mode="wrap")
    return array


def digest_of(*feeds: Tensors) -> bytes:
    """A key that only feeds with the same names, shapes, types and values share."""
    digest = hashlib.sha256()
    for name, array in (item for feed in feeds for item in feed.items()):
        digest.update(
            repr((name, array.shape, array.dtype, array.tolist() if array.dtype == object else None)).encode()
        )
        digest.update(b"" if array.dtype == object else np.ravel(array).view(np.uint8).data)
    return digest.digest()
