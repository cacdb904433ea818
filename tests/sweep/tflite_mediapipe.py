"""MediaPipe's custom operators. The expected results follow its kernels' definitions, one value at a time."""

import struct
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from tests.sweep.case import among, case, real, weights
from tests.sweep.tflite_builder import BuiltCase
from tests.sweep.tflite_case import Expected

_FILTERS = 3


def _same_padding(size, window, strides):
    return np.maximum(np.array(window) - (np.array(size) - 1) % strides - 1, 0)


@dataclass(frozen=True)
class Transposed:
    """Convolution2DTransposeBias. The file may state another `size` than MediaPipe's kernel works out."""

    window: tuple
    strides: tuple
    pads: bool
    size: tuple | None = None

    def _sizes(self, size):
        whole = (np.array(size) - 1) * self.strides + self.window
        return whole, np.array(self.size or whole - _same_padding(size, self.window, self.strides) * self.pads)

    def __call__(self, model, x):
        batch, *size, channels = model.shape(x)
        operands = [x, model.constant(weights(_FILTERS, *self.window, channels)), model.constant(weights(_FILTERS))]
        result = model.tensor([batch, *(self._sizes(np.abs(size))[1] * np.sign(size)), _FILTERS])
        options = struct.pack("<3i", 2 - self.pads, *self.strides[::-1])
        return model.add("Convolution2DTransposeBias", operands, [result], options)

    def results(self, x):
        (whole, size), kernel = self._sizes(x.shape[1:3]), weights(_FILTERS, *self.window, x.shape[3])
        result = np.tile(weights(_FILTERS), (len(x), *size, 1))
        for source, offset in product(np.ndindex(x.shape[1:3]), np.ndindex(self.window)):
            target = np.multiply(source, self.strides) + offset - np.maximum(whole - size, 0) // 2
            if (target >= 0).all() and (target < size).all():
                result[:, *target] += x[:, *source] @ kernel[:, *offset].T
        return [result]


@dataclass(frozen=True)
class Pooling:
    """MaxPoolingWithArgmax2D; and with `unpools`, MaxUnpooling2D of its results."""

    window: tuple
    strides: tuple
    pads: bool
    unpools: bool = False
    relu6: bool = False

    def _sizes(self, size):
        padding = _same_padding(size, self.window, self.strides) * self.pads
        return (size + padding - self.window) // self.strides + 1, padding // 2

    def __call__(self, model, x):
        batch, *size, channels = model.shape(x)
        pooled = self._sizes(np.abs(size))[0] * np.sign(size)
        options = struct.pack("<6i16x", 2 - self.pads, *self.strides[::-1], *self.window[::-1], 3 * self.relu6)
        results = [model.tensor([batch, *pooled, channels]) for _ in range(2)]
        model.add("MaxPoolingWithArgmax2D", [x], results, options)
        if not self.unpools:
            return results
        return model.add("MaxUnpooling2D", results, [model.tensor([batch, *pooled * self.window, channels])], options)

    def results(self, x):
        size, before = self._sizes(np.array(x.shape[1:3]))
        values, places = (np.full((len(x), *size, x.shape[3]), start, np.float32) for start in (-np.inf, 0))
        for target, (place, offset) in product(np.ndindex(*size), enumerate(np.ndindex(self.window))):
            source = np.multiply(target, self.strides) + offset - before
            if (source >= 0).all() and (source < x.shape[1:3]).all():
                places[:, *target][x[:, *source] > values[:, *target]] = place + 0.1
                values[:, *target] = np.maximum(values[:, *target], x[:, *source])
        values = np.clip(values, 0, 6) if self.relu6 else values
        if not self.unpools:
            return [values, places]
        spread = np.zeros((len(x), *size * self.window, x.shape[3]), np.float32)
        for row, *at, channel in np.ndindex(values.shape):
            offset = divmod(int(places[row, *at, channel]), self.window[1])
            spread[row, *np.multiply(at, self.window) + offset, channel] = values[row, *at, channel]
        return [spread]


class _Defined(BuiltCase):
    """A setting whose expected results come from its `build`."""

    def _save(self, folder, feeds):
        (path := folder / "model.tflite").write_bytes(self._converted(feeds))
        return path, None, [[Expected(each, 0) for each in self.build.results(*arrays)] for arrays in feeds]


def _setting(name, layer, x, **settings):
    return _Defined.of(case(f"mediapipe-{name}", layer, x), **settings)


def mediapipe():
    images = {"even": real(1, 6, 8, 4), "odd": real(2, 5, 7, 2), "free": real(-2, -6, -7, 3)}
    windows = (((2, 2), (2, 2)), ((4, 4), (2, 2)), ((3, 2), (2, 1)), ((3, 3), (3, 3)), ((1, 2), (2, 3)))
    for (size, x), (window, strides), pads in product(images.items(), windows, (True, False)):
        name = f"{size}-{'same' if pads else 'valid'}-k{window[0]}{window[1]}-s{strides[0]}{strides[1]}"
        yield _setting(f"deconv-{name}", Transposed(window, strides, pads), x)
        yield _setting(f"pool-{name}", Pooling(window, strides, pads), x)
        if window == strides:
            yield _setting(f"unpool-{name}", Pooling(window, strides, pads, unpools=True), x)
    for window, pads, size in (((2, 2), True, (10, 14)), ((4, 3), True, (10, 14)), ((3, 3), False, (12, 16))):
        yield _setting(f"deconv-stated-k{window[0]}{window[1]}", Transposed(window, (2, 2), pads, size), images["odd"])
    halving = partial(Pooling, (2, 2), (2, 2), pads=True)
    yield _setting("unpool-with-ties", halving(unpools=True), among([0, 1], 1, 6, 8, 4))
    yield _setting("unpool-oblong", Pooling((2, 4), (2, 4), pads=True, unpools=True), images["even"])
    yield _setting("pool-with-relu6", halving(relu6=True), images["even"])
    overlapping = Pooling((3, 3), (2, 2), pads=True, unpools=True)
    yield _setting("unpool-overlapping", overlapping, images["even"], refused="MaxUnpooling2D")
