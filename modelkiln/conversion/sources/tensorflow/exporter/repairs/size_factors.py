"""Recognise sizes that are whole multiples of a tensor's own, as upsampling layers compute them."""

from typing import NamedTuple

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site

_KEEPS_ENTRIES = {"Identity", "Reshape", "Squeeze", "Unsqueeze"}


class _Size(NamedTuple):
    """`factor` times the size of an axis."""

    axis: int
    factor: int


def factors_of(site: Site, sizes: str, image: str, axes: list[int]) -> list[int] | None:
    """The constants by which the vector `sizes` multiplies these axes of `image`, if that is how it is computed."""
    entries = _entries(site, sizes, image)
    return [entry.factor for entry in entries] if [entry.axis for entry in entries] == axes else None


def _entries(site: Site, tensor: str, image: str) -> list[_Size]:
    """The entries of a vector of sizes, or none if they are not all such multiples."""
    node = site.producer(tensor)
    if node is None or not node.input:
        return []
    if node.type == "Shape":
        return [_Size(axis, 1) for axis in range(len(site.shape(image) or ()))] if node.input[0] == image else []
    if node.type in _KEEPS_ENTRIES or (node.type == "Cast" and site.dtype(tensor) in (np.int32, np.int64)):
        return _entries(site, node.input[0], image)
    if node.type == "Concat":
        parts = [_entries(site, name, image) for name in node.input]
        return [entry for part in parts for entry in part] if all(parts) else []
    if node.type == "Slice":
        bounds = [
            bound.item() for name in node.input[1:] if (bound := site.constant(name)) is not None and bound.size == 1
        ]
        is_plain = len(bounds) == len(node.input) - 1 and bounds[3:] in ([], [1])
        return _entries(site, node.input[0], image)[bounds[0] : bounds[1]] if is_plain else []
    if node.type == "Mul":
        for sizes, other in (node.input, node.input[::-1]):
            factors = site.constant(other)
            if factors is not None and factors.size in (1, len(entries := _entries(site, sizes, image))):
                pairs = zip(entries, np.resize(factors, len(entries)).tolist(), strict=True)
                return [_Size(entry.axis, entry.factor * factor) for entry, factor in pairs]
    return []
