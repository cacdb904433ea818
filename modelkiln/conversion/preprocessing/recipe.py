"""The steps from a picture to a model's input, as plain numbers that Pillow or an ONNX graph can carry out."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image

from modelkiln.conversion.core.tensors import Array

Channels = Literal["rgb", "bgr", "gray"]
Interpolation = Literal["bilinear", "bicubic"]
FILTERS: dict[Interpolation, Image.Resampling] = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
}


@dataclass(frozen=True)
class Recipe:
    """Resize, keep the centre, put the channels in order, and then compute `(pixels * scale - mean) / std`."""

    resize: tuple[int, ...] = ()  # The shorter side, or a height and a width.
    crop: tuple[int, ...] = ()  # A height and a width. A smaller picture gets a black border.
    interpolation: Interpolation = "bilinear"
    rounds_to_even: bool = False  # Where a margin is odd. Otherwise the crop lies nearer to the top and the left.
    channels: Channels = "rgb"
    scale: float = 1
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)

    @property
    def mode(self) -> str:
        return "L" if self.channels == "gray" else "RGB"

    @property
    def factors(self) -> Array:
        """What one step of a pixel's 255 becomes, for each channel."""
        return np.array([self.scale / std for std in self.std])

    @property
    def offsets(self) -> Array:
        return -np.asarray(np.divide(self.mean, self.std))

    @property
    def size(self) -> tuple[int, ...] | None:
        """The height and the width of every result, if they are fixed."""
        return self.crop or (self.resize if len(self.resize) == 2 else None)

    def resized(self, height: int, width: int) -> tuple[int, ...]:
        if len(self.resize) != 1:
            return self.resize or (height, width)
        return tuple(side * self.resize[0] // min(height, width) for side in (height, width))

    def __call__(self, picture: Image.Image) -> Array:
        """The input for one picture, with its channels last."""
        height, width = self.resized(picture.height, picture.width)
        picture = picture.convert(self.mode).resize((width, height), FILTERS[self.interpolation])
        if self.crop:
            margins = (height - self.crop[0], width - self.crop[1])
            top, left = (round(margin / 2) if self.rounds_to_even else margin // 2 for margin in margins)
            picture = picture.crop((left, top, left + self.crop[1], top + self.crop[0]))
        pixels = np.atleast_3d(np.asarray(picture))[..., :: -1 if self.channels == "bgr" else 1]
        result: Array = (pixels * self.factors + self.offsets).astype(np.float32)
        return result

    def __str__(self) -> str:
        to = f"a shorter side of {self.resize[0]}" if len(self.resize) == 1 else _sides(self.resize)
        steps = [f"resized to {to} ({self.interpolation})"] if self.resize else []
        steps += [f"cropped to the central {_sides(self.crop)}"] if self.crop else []
        steps += ["in grey" if self.channels == "gray" else f"in {self.channels.upper()} order"]
        steps += [f"multiplied by {self.scale:g}" if self.scale != 1 else "in 0…255"]
        steps += [f"minus {_numbers(self.mean)}"] if any(self.mean) else []
        steps += [f"divided by {_numbers(self.std)}"] if set(self.std) != {1} else []
        return ", ".join(steps)


def _sides(size: tuple[int, ...]) -> str:
    return " by ".join(map(str, size))


def _numbers(values: tuple[float, ...]) -> str:
    return f"[{', '.join(f'{value:g}' for value in values)}]"
