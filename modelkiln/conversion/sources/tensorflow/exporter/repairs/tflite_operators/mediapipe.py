"""MediaPipe's transposed convolution, pooling and unpooling. TensorRT has neither MaxPool's indices nor MaxUnpool."""

from itertools import product

import numpy as np

from modelkiln.conversion.sources.tensorflow.exporter.repairs.site import Site, repairs

_SPATIAL, _TO_THE_END = np.array([1, 2]), 2**31 - 1
_RANGES = {1: (0, np.inf), 2: (-1, 1), 3: (0, 6)}  # Of the fused activations that pooling applies.
_PLACE_OFFSET = np.float32(0.1)  # MediaPipe adds it, so that a place survives being stored as a float.


@repairs("TFL_MediaPipeConvolution2DTransposeBias")
def transposed_convolution(site: Site) -> None:
    op, (image, kernel, bias) = site.op, site.inputs
    window, strides = np.array(site.attribute("window")), np.array(site.attribute("strides"))
    size, stated = np.array(site.sizes(image)[1:3]), site.attribute("stated_size")

    def convolved(**padding: list[int]) -> str:
        operands = (op("Transpose", image, perm=[0, 3, 1, 2]), op("Transpose", kernel, perm=[3, 0, 1, 2]), bias)
        result = op("ConvTranspose", *operands, kernel_shape=window.tolist(), strides=strides.tolist(), **padding)
        return op("Transpose", result, perm=[0, 2, 3, 1])

    if size.min() > 0:
        excess = np.maximum(window - 1 - (size - 1) % strides, 0) * site.attribute("is_padded")
        excess = (size - 1) * strides + window - stated if stated else excess
        cut = np.maximum(excess, 0)
        pads = np.concatenate([cut // 2, cut - cut // 2])
        site.becomes(convolved(pads=pads.tolist(), output_padding=(cut - excess).tolist()))
    elif site.attribute("is_padded"):
        whole = convolved()
        before, after = _halves(site, _same_padding(site, image))
        site.becomes(op("Slice", whole, before, op("Sub", _size(site, whole), after), _SPATIAL))
    else:
        site.becomes(convolved())


@repairs("TFL_MediaPipeMaxPoolingWithArgmax2D")
def pooling(site: Site) -> None:
    op, (image,), window = site.op, site.inputs, np.array(site.attribute("window"))
    strides, size = np.array(site.attribute("strides")), np.array(site.sizes(image)[1:3])
    if site.attribute("is_padded") and (size.min() < 0 or (window - 1 > (size - 1) % strides).any()):
        (before, after), none = _halves(site, _same_padding(site, image)), np.array([0])
        image = op("Pad", image, op("Concat", none, before, none, none, after, none, axis=0), np.float32(-np.inf))
    layers = []  # For each place in the window, the values that all windows have there.
    for place in map(np.array, product(*map(range, window))):
        ends = np.where(place + 1 < window, place + 1 - window, _TO_THE_END)
        layers.append(site.with_axes("Unsqueeze", op("Slice", image, place, ends, _SPATIAL, strides), [4]))
    stacked = op("Concat", *layers, axis=4)
    largest = site.with_axes("ReduceMax", stacked, [4], keepdims=0)
    if limits := _RANGES.get(site.attribute("activation")):
        largest = op("Clip", largest, *map(np.float32, limits))
    site.becomes(largest, op("Add", site.cast(op("ArgMax", stacked, axis=4, keepdims=0), np.float32), _PLACE_OFFSET))


@repairs("TFL_MediaPipeMaxUnpooling2D")
def unpooling(site: Site) -> None:
    op, (height, width) = site.op, site.attribute("window")
    values, places = (site.with_axes("Unsqueeze", each, [2, 4]) for each in site.inputs)
    own_places = np.arange(height * width, dtype=np.float32).reshape(height, 1, width, 1)
    spread = op("Where", op("Equal", op("Floor", places), own_places), values, np.float32(0))
    site.becomes(op("Reshape", spread, op("Mul", op("Shape", site.inputs[0]), np.array([1, height, width, 1]))))


def _size(site: Site, image: str) -> str:
    """An image's height and width, as a constant if they are fixed."""
    size = np.array((site.shape(image) or [-1] * 4)[1:3])
    return site.op("Identity", size) if size.min() > 0 else site.op("Gather", site.op("Shape", image), _SPATIAL)


def _same_padding(site: Site, image: str) -> str:
    """The rows and columns that `same` padding adds to an image. The transposed convolution cuts off as many."""
    op, window, strides = site.op, np.array(site.attribute("window")), np.array(site.attribute("strides"))
    total = op("Sub", window - 1, op("Mod", op("Sub", _size(site, image), np.array(1)), strides))
    return op("Where", op("Less", total, np.array(0)), np.array(0), total)


def _halves(site: Site, total: str) -> tuple[str, str]:
    before = site.op("Div", total, np.array(2))
    return before, site.op("Sub", total, before)
