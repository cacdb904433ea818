"""Adaptive pooling at free sizes."""

import math
from functools import partial
from itertools import product

from torch import nn
from torch.nn import functional

from tests.sweep_pytorch.case import Input, case, layer, real

FREE = {1: real(-3, 4, -11), 2: real(-3, 4, -9, -12), 3: real(-3, 2, -5, -6, -7)}
FIXED = real(-3, 4, 14, 26)


class Pyramid(nn.Module):
    """The pooling branches of PSPNet, and a classifier's spatial pyramid."""

    def forward(self, x):
        coarse = functional.interpolate(functional.adaptive_avg_pool2d(x, 2), x.shape[2:], mode="bilinear")
        fine = functional.interpolate(functional.adaptive_avg_pool2d(x, 6), x.shape[2:], mode="bilinear")
        return coarse + fine, functional.adaptive_max_pool2d(x, [4, 4]).flatten(1)


class Matching(nn.Module):
    def forward(self, x, y):
        return functional.adaptive_avg_pool2d(x, y.shape[2:]) + functional.adaptive_max_pool2d(x, y.shape[2:]) * y


def _input_for(kind, rank, size):
    """torch.export fixes an axis whose size max pooling keeps."""
    if kind == "Avg" or not isinstance(size, tuple):
        return FREE[rank]
    batch, channels, *own = FREE[rank].shape
    return real(batch, channels, *(old if new else -old for old, new in zip(own, size, strict=True)))


def layers():
    sizes = {1: (1, 4, 30), 2: (1, (3, 5), (None, 1), (2, None), (20, 4)), 3: (1, (2, 4, 3), (None, 1, 9))}
    for kind, rank in product(("Avg", "Max"), FREE):
        make = getattr(nn, f"Adaptive{kind}Pool{rank}d")
        for size in sizes[rank]:
            spelled = "x".join(map(str, size)) if isinstance(size, tuple) else size
            yield layer(
                f"adaptive-{kind.lower()}{rank}d-to-{spelled}", partial(make, size), _input_for(kind, rank, size)
            )
        yield layer(f"adaptive-{kind.lower()}{rank}d-scripted", partial(make, 3), FREE[rank], is_scripted=True)
        yield layer(f"adaptive-{kind.lower()}{rank}d-decomposed", partial(make, 3), FREE[rank], is_decomposed=True)
    for kind in ("Avg", "Max"):
        make = partial(getattr(nn, f"Adaptive{kind}Pool2d"), (4, 3))
        yield layer(f"adaptive-{kind.lower()}-unbatched", make, real(4, -9, -12))
        yield layer(f"adaptive-{kind.lower()}-of-doubles", make, Input((-3, 4, -9, -12), "float64"))
        yield layer(f"adaptive-{kind.lower()}-opset-18", make, FREE[2], options={"opset": 18})


def indices():
    for rank, size in ((1, 4), (1, 1), (2, (3, 5)), (2, (20, 1)), (3, (2, 4, 3))):
        make = partial(getattr(nn, f"AdaptiveMaxPool{rank}d"), size, return_indices=True)
        yield layer(f"adaptive-places{rank}d-to-{size if rank == 1 else size[0]}", make, FREE[rank])
    yield layer("adaptive-places-of-even-windows", partial(nn.AdaptiveMaxPool2d, (7, 2), return_indices=True), FIXED)


def computed_sizes():
    for is_scripted in (False, True):
        suffix = "-scripted" * is_scripted
        yield layer(f"adaptive-pyramid{suffix}", Pyramid, FREE[2], is_scripted=is_scripted)
        yield layer(f"adaptive-to-another{suffix}", Matching, FREE[2], real(-3, 4, -4, -17), is_scripted=is_scripted)
    yield case("adaptive-to-half", lambda x: functional.adaptive_avg_pool2d(x, (x.shape[2] // 2, 3)), FREE[2])
    yield case("adaptive-area", partial(functional.interpolate, size=(4, 5), mode="area"), FREE[2])
    yield case("adaptive-area-by-half", partial(functional.interpolate, scale_factor=0.5, mode="area"), FREE[2])
    yield case(
        "adaptive-of-infinities", lambda x: functional.adaptive_avg_pool1d(x.masked_fill(x > 4, -math.inf), 4), FREE[1]
    )


CASES = [*layers(), *indices(), *computed_sizes()]
