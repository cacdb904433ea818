"""Crops of boxes. tf2onnx loops over a Resize, which in ONNX Runtime ignores a box whose crop has the image's size."""

from typing import NamedTuple

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs

_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)


class _Samples(NamedTuple):
    """Where each box is sampled along one axis of the image. Each tensor broadcasts to [boxes, height, width]."""

    before: str
    after: str
    share: str  # Of the pixel after.
    is_outside: str


@repairs("CropAndResize")
def crop_and_resize(site: Site) -> None:
    """Convert CropAndResize to lookups of pixels, in the order of TensorFlow's own arithmetic."""
    op, (images, _, owners, _) = site.op, site.inputs
    pixels = op("Flatten", site.cast(images, np.float32), axis=3)
    height, width = (op("Gather", op("Shape", images), np.int64(axis)) for axis in (1, 2))
    rows, columns = _samples(site, 0, height), _samples(site, 1, width)
    first_row = op("Mul", site.with_axes("Unsqueeze", site.cast(owners, np.int64), [1, 2]), height)

    def pixel(row: str, column: str) -> str:
        return op("Gather", pixels, op("Add", op("Mul", op("Add", first_row, row), width), column))

    def between(first: str, second: str, share: str) -> str:
        return op("Add", first, op("Mul", op("Sub", second, first), site.with_axes("Unsqueeze", share, [3])))

    if site.attribute("method") == "nearest":
        crops = pixel(
            *(op("Where", op("Less", each.share, _HALF), each.before, each.after) for each in (rows, columns))
        )
    else:
        top, bottom = (
            between(pixel(row, columns.before), pixel(row, columns.after), columns.share)
            for row in (rows.before, rows.after)
        )
        crops = between(top, bottom, rows.share)
    is_outside = site.with_axes("Unsqueeze", op("Or", rows.is_outside, columns.is_outside), [3])
    site.becomes(op("Where", is_outside, np.float32(site.attribute("extrapolation_value", 0)), crops))


def _samples(site: Site, axis: int, size: str) -> _Samples:
    op, (_, boxes, _, crop_size) = site.op, site.inputs
    start, end = (op("Gather", boxes, np.array([axis + corner]), axis=1) for corner in (0, 2))
    count = site.cast(op("Gather", crop_size, np.int64(axis)), np.float32)
    last = op("Sub", site.cast(size, np.float32), _ONE)
    step = op("Div", op("Mul", op("Sub", end, start), last), op("Max", op("Sub", count, _ONE), _ONE))
    spread = op("Add", op("Mul", start, last), op("Mul", op("Range", _ZERO, count, _ONE), step))
    centre = op("Mul", op("Mul", op("Add", start, end), _HALF), last)
    places = site.with_axes("Unsqueeze", op("Where", op("Greater", count, _ONE), spread, centre), [2 - axis])
    is_outside = op("Or", op("Or", op("Less", places, _ZERO), op("Greater", places, last)), op("IsNaN", places))
    places = op("Where", is_outside, _ZERO, places)
    before = op("Floor", places)
    after = site.cast(op("Ceil", places), np.int64)
    return _Samples(site.cast(before, np.int64), after, op("Sub", places, before), is_outside)
