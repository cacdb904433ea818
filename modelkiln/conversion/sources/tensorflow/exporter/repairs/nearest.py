"""Nearest-neighbour resizing.

TensorFlow multiplies a position by old / new in float32, and ONNX divides it by new / old. Where a sampling point
falls exactly between two pixels, they round to different ones. So Resize is kept only where no such point can occur,
or the factor is a whole number; elsewhere the pixels are gathered by TensorFlow's own formula.
"""

import numpy as np

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs
from modelkiln.conversion.sources.tensorflow.exporter.repairs.size_factors import factors_of

_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)
_LONGEST_SIDE = 2**20  # A whole factor is verified for results up to this size.
_MARGIN = 1e-6  # Of the size. Float32 cannot move a point that is this far from a pixel's border across it.
_FIXED_POINT_ONE = 2**16


@repairs("ResizeNearestNeighbor", "TFL_RESIZE_NEAREST_NEIGHBOR")
def nearest(site: Site) -> None:
    old, new = (site.shape(site.inputs[0]) or [-1] * 4)[1:3], site.constant(site.inputs[1])
    image = site.to_channels_first(site.inputs[0], 2)
    if new is not None and min(old) > 0:
        resized = _between_fixed_sizes(site, image, list(zip(old, new.tolist(), strict=True)))
    elif (factors := factors_of(site, site.inputs[1], site.inputs[0], [1, 2])) and _always_repeats(site, factors):
        resized = _resize(site, image, np.array(factors))
    else:
        resized = _between_free_sizes(site, image)
    site.becomes(site.to_own_layout(resized, 2))


def _resize(site: Site, image: str, scales: Array, grid: str = "asymmetric") -> str:
    rounding = "floor" if grid == "asymmetric" else "round_prefer_ceil"
    settings = {"mode": "nearest", "coordinate_transformation_mode": grid, "nearest_mode": rounding}
    return site.op("Resize", image, np.zeros(0, np.float32), np.array([1, 1, *scales], np.float32), **settings)


def _between_fixed_sizes(site: Site, image: str, sizes: list[tuple[int, int]]) -> str:
    scales = np.array([new / old for old, new in sizes])
    if all(_repeats(site, *pair) for pair in sizes):
        return _resize(site, image, scales)
    if not _uses_fixed_point(site) and all(_is_clear_of_borders(site, *pair) for pair in sizes):
        grid = "align_corners" if _has_corners(site) else "half_pixel" if _has_centres(site) else "asymmetric"
        # ONNX rounds the new size down, so a scale must not fall short.
        return _resize(site, image, np.nextafter(scales.astype(np.float32), np.float32(np.inf)), grid)
    for axis, pair in enumerate(sizes, 2):
        image = site.op("Gather", image, _pixels(site, *pair), axis=axis)
    return image


def _has_corners(site: Site) -> bool:
    return bool(site.attribute("align_corners"))


def _has_centres(site: Site) -> bool:
    return bool(site.attribute("half_pixel_centers"))


def _uses_fixed_point(site: Site) -> bool:
    """Whether it is LiteRT's kernel for uint8, which on the plain grid has a scale with 16 binary places."""
    producer = site.producer(site.inputs[0])
    stored = producer.input[0] if producer.type == "DequantizeLinear" else site.inputs[0]
    is_plain = not _has_corners(site) and not _has_centres(site)
    return site.operator.startswith("TFL_") and is_plain and site.dtype(stored) == np.uint8


def _pixels(site: Site, old: int, new: int) -> Array:
    """The pixel that the original takes for each position of the result."""
    if _uses_fixed_point(site):
        return np.minimum(np.arange(new) * (old * _FIXED_POINT_ONE // new + 1) // _FIXED_POINT_ONE, old - 1)
    inset = int(_has_corners(site) and new > 1)
    points = (np.arange(new, dtype=np.float32) + _HALF * _has_centres(site)) * (
        np.float32(old - inset) / np.float32(new - inset)
    )
    return np.minimum(np.floor(points.astype(np.float64) + 0.5 * _has_corners(site)), old - 1).astype(np.int64)


def _repeats(site: Site, old: int, new: int) -> bool:
    return new % old == 0 and np.array_equal(_pixels(site, old, new), np.arange(new) // (new // old))


def _always_repeats(site: Site, factors: list[int]) -> bool:
    """Whether each pixel is repeated at every size. Unless corners are aligned, the scale is the same at all sizes."""
    if _has_corners(site) or _uses_fixed_point(site):
        return False
    return all(0 < k <= _LONGEST_SIDE and _repeats(site, _LONGEST_SIDE // k, _LONGEST_SIDE // k * k) for k in factors)


def _is_clear_of_borders(site: Site, old: int, new: int) -> bool:
    if _has_corners(site):
        points = np.linspace(0, old - 1, new) + 0.5
    else:
        points = (np.arange(new) + 0.5 * _has_centres(site)) * old / new
    is_clear = (points == 0) | (np.abs(points - np.round(points)) > _MARGIN * old)
    return bool(is_clear.all()) and np.array_equal(np.floor(points), _pixels(site, old, new))


def _between_free_sizes(site: Site, image: str) -> str:
    old_sizes, new_sizes = site.op("Shape", image), site.cast(site.inputs[1], np.int64)
    for axis in (2, 3):
        old, new = site.op("Gather", old_sizes, np.int64(axis)), site.op("Gather", new_sizes, np.int64(axis - 2))
        image = site.op("Gather", image, _computed_pixels(site, old, new), axis=axis)
    return image


def _computed_pixels(site: Site, old: str, new: str) -> str:
    """Add nodes that do what `_pixels` does."""
    op, unit = site.op, np.int64(_FIXED_POINT_ONE)
    positions = op("Range", np.int64(0), new, np.int64(1))
    if _uses_fixed_point(site):
        scale = op("Add", op("Div", op("Mul", old, unit), new), np.int64(1))
        pixels = site.cast(op("Div", op("Mul", positions, scale), unit), np.float32)
        return site.cast(op("Min", pixels, op("Sub", site.cast(old, np.float32), _ONE)), np.int64)
    old, new, positions = (site.cast(each, np.float32) for each in (old, new, positions))
    last = op("Sub", old, _ONE)
    scale = op("Div", last, op("Max", op("Sub", new, _ONE), _ONE)) if _has_corners(site) else op("Div", old, new)
    points = op("Mul", op("Add", positions, _HALF) if _has_centres(site) else positions, scale)
    pixels = op("Floor", points)
    if _has_corners(site):  # Adding a half first would round a point that is just below one.
        pixels = op("Add", pixels, op("Where", op("Less", op("Sub", points, pixels), _HALF), _ZERO, _ONE))
    return site.cast(op("Min", pixels, last), np.int64)
