"""torchvision's operators. Without torchvision they run on our kernels, which test_pytorch_libraries.py checks."""

from functools import partial
from itertools import product

import numpy as np
import torch
from torch import nn

from modelkiln.conversion.sources.pytorch.libraries import has_torchvision
from tests.sweep_pytorch.case import Input, case, layer, real, whole

has_torchvision()  # It registers the operators, by an import that cannot run inside a trace.


def corners(random, shape):
    """Boxes that overlap, pass the picture's edges, and now and then are empty or inside out."""
    starts = random.uniform(-3, 9, (shape[0], 2))
    sides = random.uniform(2, 9, (shape[0], 2)) * random.choice([1] * 10 + [0, -0.2], (shape[0], 1))
    return np.concatenate([starts, starts + sides], 1)


def regions(random, shape):
    return np.concatenate([random.integers(0, 2, (shape[0], 1)), corners(random, shape)], 1)


BOXES, SCORES, REGIONS = Input((30, 4), make=corners), real(30), Input((7, 5), make=regions)
MAPS = real(2, 4, 9, 11)


def _by_class(boxes, scores, classes):
    """As torchvision's batched_nms moves each class's boxes apart."""
    return torch.ops.torchvision.nms(boxes + (classes * (boxes.max() + 1))[:, None], scores, 0.3)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(3, 5, 3, 2)

    def forward(self, image):
        cells = self.head(image).sigmoid()[0].flatten(1).t()
        cells = cells[cells[:, 4] > 0.4]
        boxes = torch.cat([cells[:, :2] - cells[:, 2:4] / 2, cells[:, :2] + cells[:, 2:4] / 2], 1)
        kept = torch.ops.torchvision.nms(boxes, cells[:, 4], 0.5)[:10]
        return boxes[kept], cells[kept, 4]


class Pooling(nn.Module):
    """It pools regions that it predicts."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(11, 4)

    def forward(self, maps):
        sides = self.head(maps[0, 0]).sigmoid() * 6
        boxes = torch.cat([torch.zeros_like(sides[:, :1]), sides[:, :2], sides[:, :2] + sides[:, 2:]], 1)
        return torch.ops.torchvision.roi_align(maps, boxes, 1.0, 2, 2, 2, True).flatten(1)


class Deforming(nn.Module):
    def __init__(
        self, kernel=(3, 3), stride=(1, 1), padding=(1, 1), dilation=(1, 1), groups=1, moves=1, uses_mask=True
    ):
        super().__init__()
        taps = moves * kernel[0] * kernel[1]
        self.offsets, self.mask = (nn.Conv2d(4, count * taps, kernel, stride, padding, dilation) for count in (2, 1))
        self.weight, self.bias = nn.Parameter(torch.empty(6, 4 // groups, *kernel)), nn.Parameter(torch.empty(6))
        self.sizes, self.uses_mask = (*stride, *padding, *dilation, groups, moves), uses_mask

    def forward(self, x):
        mask = self.mask(x).sigmoid() if self.uses_mask else torch.zeros(x.size(0), 1)
        a, b, c, d, e, f, g, h = self.sizes
        return torch.ops.torchvision.deform_conv2d(
            x, self.weight, self.offsets(x), mask, self.bias, a, b, c, d, e, f, g, h, self.uses_mask
        )


def suppression():
    for threshold in (0.0, 0.3, 0.7, 1.5):
        yield case(
            f"nms-at-{threshold}",
            partial(lambda at, *given: torch.ops.torchvision.nms(*given, at), threshold),
            BOXES,
            SCORES,
        )
    yield case("nms-by-class", _by_class, BOXES, SCORES, whole(30, within=(0, 2)))
    yield layer("nms-detector", Detector, real(1, 3, 12, 12))
    yield layer("nms-detector-free-size", Detector, real(1, 3, -12, -14))
    yield layer("nms-detector-scripted", Detector, real(1, 3, 12, 12), is_scripted=True, routes=("torchscript",))


def pooling():
    def align(ratio, is_aligned, maps, boxes):
        return torch.ops.torchvision.roi_align(maps, boxes, 0.75, 3, 2, ratio, is_aligned)

    for ratio, is_aligned in product((-1, 2), (False, True)):
        yield case(f"roi_align-{ratio}{'-aligned' * is_aligned}", partial(align, ratio, is_aligned), MAPS, REGIONS)
    yield layer("roi_align-predicted", Pooling, real(1, 4, 9, 11))
    yield case(
        "roi_pool", lambda maps, boxes: torch.ops.torchvision.roi_pool(maps, boxes, 0.75, 3, 2)[0], MAPS, REGIONS
    )


def deforming():
    image, settings = real(-3, 4, 7, 8), {"tolerance": 1e-3}
    yield layer("deform", Deforming, image, **settings)
    yield layer("deform-scripted", Deforming, image, is_scripted=True, routes=("torchscript",), **settings)
    yield layer("deform-free-size", Deforming, real(-3, 4, -7, -8), **settings)
    yield layer("deform-without-a-mask", partial(Deforming, uses_mask=False), image, **settings)
    yield layer("deform-uneven", partial(Deforming, (3, 2), (2, 1), (0, 2), (1, 2)), image, **settings)
    yield layer("deform-groups", partial(Deforming, groups=2, moves=4), image, **settings)


CASES = [*suppression(), *pooling(), *deforming()]
