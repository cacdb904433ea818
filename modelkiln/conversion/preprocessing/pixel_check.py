"""Tell whether two ways of preparing pictures differ by more than rounding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.preprocessing.recipe import Recipe

# Libraries round to eight bits after each of two passes, and do not agree on whether rows or columns come first.
_MOST_STEPS = 2.01
_MOST_BIAS = 0.1
_SIZES = ((375, 500), (500, 333), (97, 131), (479, 641))  # Upright and lying; to shrink and to enlarge.


@dataclass(frozen=True)
class PixelError:
    """How far two preparations of the same pictures are apart, in steps of a pixel's 255."""

    largest: float
    is_biased: bool  # Whether a channel lies to one side, which rounding does not cause.

    @classmethod
    def between(cls, ours: list[Array], theirs: list[Array], recipe: Recipe) -> Self:
        """The arrays have their channels last."""
        pairs = list(zip(ours, theirs, strict=True))
        if any(one.shape != other.shape for one, other in pairs):
            return cls(math.inf, is_biased=False)
        steps = np.concatenate([(one.astype(np.float64) - other).reshape(-1, one.shape[-1]) for one, other in pairs])
        steps /= recipe.factors
        by_chance = 2 / math.sqrt(len(steps))
        return cls(float(np.abs(steps).max()), bool(np.abs(steps.mean(axis=0)).max() > _MOST_BIAS + by_chance))

    @property
    def is_rounding(self) -> bool:
        return self.largest <= _MOST_STEPS and not self.is_biased


def trial_pictures(recipe: Recipe) -> Iterator[Image.Image]:
    """Patches of colour under noise, in which a shift by one pixel or another filter shows at once.

    They keep away from black and white, where a filter's overshoot is cut off and the order of the passes matters.
    Only the last picture, of stripes, has the whole range.
    """
    random, sizes = np.random.default_rng(0), list(_SIZES)
    if recipe.crop and len(recipe.resize) < 2:
        # Libraries place a crop differently only where its margin is one short of a multiple of four.
        short = recipe.resize[0] if recipe.resize else max(recipe.crop)
        high, wide = (short + (side + 3 - short) % 4 for side in recipe.crop)
        sizes += [(high, short), (short, wide)]
    for height, width in sizes:
        patches = Image.fromarray(random.integers(80, 176, (5, 7, 3), np.uint8)).resize((width, height))
        yield Image.fromarray((np.asarray(patches) + random.integers(-50, 51, (height, width, 3))).astype(np.uint8))
    yield Image.fromarray((255 * random.integers(0, 2, (1, 40, 3), np.uint8)).repeat(210, 0).repeat(7, 1))
