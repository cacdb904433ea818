"""Make a vision model's inputs, with its image processor if the folder has one."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from modelkiln.contract.edits import Edit
from modelkiln.conversion.core.original import PreparedFeed
from modelkiln.conversion.core.tensors import Array, Tensors

_PHOTOS = ((300, 400), (360, 330))  # Unlike in shape, so that a processor that pads has to.
_SMALL = 256
_STEP = 32  # The usual stride of a whole network.


class Pictures:
    """The pixels that a processor gives, with their mask if it pads. Without a processor they are standardised."""

    name = "image"

    def __init__(
        self, process: Callable[[list[Any]], Mapping[str, Any]] | None, channels: int, size: tuple[int, int]
    ) -> None:
        random = np.random.default_rng(0)
        if process:
            mode = "L" if channels == 1 else "RGB"
            photos = [
                Image.fromarray((255 * _scene(random, 3, *size)).astype(np.uint8).transpose(1, 2, 0)).convert(mode)
                for size in _PHOTOS
            ]
            self._one, self._two = (
                {name: np.asarray(array) for name, array in process(some).items()} for some in (photos[:1], photos)
            )
        else:
            self._two = {
                "pixel_values": np.stack([4 * _scene(random, channels, *size) - 2 for _ in _PHOTOS]).astype(np.float32)
            }
            self._one = {name: array[:1] for name, array in self._two.items()}
        self._size: tuple[int, ...] = self._one["pixel_values"].shape[-2:]
        self._small = self._size if max(self._size) <= _SMALL else (_SMALL - _STEP, _SMALL - _STEP)
        self.usual_sizes = dict(zip(("height", "width"), self._size, strict=True))
        self.axes = {
            name: [*[None] * (array.ndim - 3), "height", "width"]
            if self._is_spatial(name)
            else [None] * (array.ndim - 1)
            for name, array in self._one.items()
        }

    def _is_spatial(self, name: str) -> bool:
        return bool(self._one[name].ndim > 2 and self._one[name].shape[-2:] == self._size)

    def usual(self) -> Tensors:
        return self._one

    def at_other_sizes(self) -> Iterator[Tensors]:
        height, width = self._small
        low = _STEP * max(min(height, width) // 2 // _STEP, 1)
        sizes = [
            (low + 43, low + 9),
            (height + 37, width + 75),
            (low + _STEP, low + 2 * _STEP),
            (height + 2 * _STEP, width + _STEP),
        ]
        for size in (
            *sizes,
            (2 * height, 3 * width),
            (3 * height, 2 * width),
            (2 * height, 2 * width),
            (3 * height, 3 * width),
        ):
            yield self._resampled(size)

    def trials(self, is_free: bool) -> list[PreparedFeed]:
        three = {
            name: np.concatenate([array, _mirrored(array[:1]) if self._is_spatial(name) else array[:1]])
            for name, array in self._resampled(self._small if is_free else self._size).items()
        }
        return [PreparedFeed("a picture as its processor gives it", self._one), PreparedFeed("three pictures", three)]

    def doubts(self) -> list[Edit]:
        return []

    def _resampled(self, size: tuple[int, ...]) -> Tensors:
        def resampled(array: Array) -> Array:
            for axis, wanted in zip((-2, -1), size, strict=True):
                array = array.take(np.arange(wanted) * array.shape[axis] // wanted, axis)
            return array

        return {name: resampled(array) if self._is_spatial(name) else array for name, array in self._two.items()}


def _mirrored(array: Array) -> Array:
    """Reals upside down. A mask stays, since padding is always below and to the right."""
    return array[..., ::-1, :] if array.dtype.kind == "f" else array


def _scene(random: np.random.Generator, channels: int, height: int, width: int) -> Array:
    """A picture in 0…1 with patches of several sizes, since pooling averages plain noise into the same grey."""
    scene, rows, columns = np.zeros((channels, height, width)), np.arange(height)[:, None], np.arange(width)
    for cells, weight in ((3, 0.5), (11, 0.3), (64, 0.2)):
        scene += weight * random.random((channels, cells, cells))[:, rows * cells // height, columns * cells // width]
    return scene
