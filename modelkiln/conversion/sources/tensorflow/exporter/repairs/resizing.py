"""Resizing that interpolates. Bicubic and area resizing become weighted sums of rows and then of columns.

tf2onnx maps both to ONNX's Resize, which has no area mode, and whose cubic differs from TensorFlow's in its
coefficient, at the borders, and by not rounding positions to a table.
"""

from collections.abc import Callable

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs

_TABLE_SIZE = np.float32(1024)  # TensorFlow looks the cubic's weights up at this many positions between two pixels.
_TAPS = np.array([-1, 0, 1, 2], np.float32)
_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)


@repairs("ResizeBicubic")
def bicubic(site: Site) -> None:
    _resize_each_axis(site, _bicubic_along)


@repairs("ResizeArea")
def area(site: Site) -> None:
    if site.attribute("align_corners"):
        raise ValueError("area resizing with aligned corners is not supported")
    _resize_each_axis(site, _area_along)


@repairs("ResizeBilinear")
def bilinear(site: Site) -> None:
    """Convert bilinear resizing.

    tf2onnx turns fixed sizes into float32 scales, which can round to a result one pixel short. It also leaves an
    integer image as it is, where TensorFlow gives float32.
    """
    site.replace_input(0, site.cast(site.inputs[0], site.dtype(site.node.output[0])))
    old, new = np.array((site.shape(site.inputs[0]) or [-1] * 4)[1:3]), site.constant(site.inputs[1])
    if new is not None and old.min() > 0 and (np.floor((new / old).astype(np.float32) * old) != new).any():
        site.replace_input(1, site.op("Identity", new))  # For sizes that are not constants, it writes no scales.
    site.as_stock()


def _resize_each_axis(site: Site, along: Callable[[Site, str, int, str, str], str]) -> None:
    image = site.cast(site.inputs[0], np.float32)
    old_sizes, new_sizes = (site.cast(sizes, np.float32) for sizes in (site.op("Shape", image), site.inputs[1]))
    for axis in (2, 1):
        image = along(
            site,
            image,
            axis,
            site.op("Gather", old_sizes, np.int64(axis)),
            site.op("Gather", new_sizes, np.int64(axis - 1)),
        )
    site.becomes(image)


def _column_of_positions(site: Site, count: str) -> str:
    return site.with_axes("Unsqueeze", site.op("Range", _ZERO, count, _ONE), [1])


def _bicubic_along(site: Site, image: str, axis: int, old: str, new: str) -> str:
    op, has_centres = site.op, site.attribute("half_pixel_centers")
    last, targets = op("Sub", old, _ONE), _column_of_positions(site, new)
    scale = (
        op("Div", last, op("Max", op("Sub", new, _ONE), _ONE))
        if site.attribute("align_corners")
        else op("Div", old, new)
    )
    sources = (
        op("Sub", op("Mul", op("Add", targets, _HALF), scale), _HALF) if has_centres else op("Mul", targets, scale)
    )
    whole = op("Floor", sources)
    fraction = op("Div", op("Round", op("Mul", op("Sub", sources, whole), _TABLE_SIZE)), _TABLE_SIZE)

    a = -0.5 if has_centres else -0.75
    near, far = [a + 2, -(a + 3), 0, 1], [a, -5 * a, 8 * a, -4 * a]
    distance = op("Abs", op("Sub", _TAPS, fraction))
    first, *rest = np.array([far, near, near, far], np.float32).T  # The cubic for each tap, by Horner's rule.
    weights = op("Identity", first)
    for coefficients in rest:
        weights = op("Add", op("Mul", weights, distance), coefficients)

    taps = op("Add", whole, _TAPS)
    inside = op("Min", op("Max", taps, _ZERO), last)
    if has_centres:  # Pixels beyond the border then count for nothing; otherwise the border repeats.
        weights = op("Where", op("Equal", taps, inside), weights, _ZERO)
        weights = op("Div", weights, site.with_axes("ReduceSum", weights, [1]))
    neighbours = op("Gather", image, site.cast(inside, np.int64), axis=axis)
    weighted = op("Mul", neighbours, site.with_axes("Unsqueeze", weights, range(2, 5 - axis)))
    return site.with_axes("ReduceSum", weighted, [axis + 1], keepdims=0)


def _area_along(site: Site, image: str, axis: int, old: str, new: str) -> str:
    op, scale = site.op, site.op("Div", old, new)
    starts, pixels = op("Mul", _column_of_positions(site, new), scale), op("Range", _ZERO, old, _ONE)
    overlap = op("Sub", op("Min", op("Add", pixels, _ONE), op("Add", starts, scale)), op("Max", pixels, starts))
    weights = op("Div", op("Relu", overlap), scale)
    if axis == 2:
        return op("MatMul", weights, image)
    return op("Transpose", op("MatMul", weights, op("Transpose", image, perm=[0, 2, 1, 3])), perm=[0, 2, 1, 3])
