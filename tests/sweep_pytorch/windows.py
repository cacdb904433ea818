"""Convolution, pooling, padding and resizing."""

from functools import partial
from itertools import product

from torch import nn
from torch.nn import functional

from tests.sweep_pytorch.case import case, layer, real

LINE = real(-3, 4, -11)
IMAGE = real(-3, 4, -9, -12)
FIXED = real(-3, 4, 14, 26)
VOLUME = real(-3, 2, 5, 6, 7)


def convolutions():
    for kernel, stride, padding, dilation in ((3, 1, 1, 1), (1, 3, 0, 1), (2, 2, 1, 1), (3, 2, 2, 2)):
        name = f"k{kernel}-s{stride}-p{padding}-d{dilation}"
        yield layer(f"conv2d-{name}", partial(nn.Conv2d, 4, 2, kernel, stride, padding, dilation), IMAGE)
        make = partial(nn.ConvTranspose2d, 4, 2, kernel, stride, padding, stride - 1, dilation=dilation)
        yield layer(f"deconv2d-{name}", make, IMAGE)
    for kernel, dilation in ((2, 1), (4, 1), (3, 2), (2, 3)):
        make = partial(nn.Conv1d, 4, 2, kernel, padding="same", dilation=dilation)
        yield layer(f"conv1d-same-k{kernel}-d{dilation}", make, LINE)
    for mode in ("reflect", "replicate", "circular"):
        yield layer(f"conv2d-{mode}", partial(nn.Conv2d, 4, 2, 3, padding=1, padding_mode=mode), IMAGE)
    yield layer("conv2d-depthwise", partial(nn.Conv2d, 4, 8, 3, groups=4, bias=False), IMAGE)
    yield layer("conv3d", partial(nn.Conv3d, 2, 2, (1, 2, 3), (1, 2, 1)), VOLUME)
    yield layer("deconv1d-groups", partial(nn.ConvTranspose1d, 4, 2, 4, 2, 1, groups=2), LINE)


def pooling():
    for (kernel, stride, padding), ceil in product(((2, 2, 0), (3, 2, 1), (2, 3, 1)), (False, True)):
        name = f"k{kernel}-s{stride}-p{padding}{'-ceil' * ceil}"
        yield layer(f"maxpool-{name}", partial(nn.MaxPool2d, kernel, stride, padding, ceil_mode=ceil), IMAGE)
        yield layer(f"avgpool-{name}", partial(nn.AvgPool2d, kernel, stride, padding, ceil), IMAGE)
    yield layer("avgpool-without-padding", partial(nn.AvgPool1d, 3, 2, 1, True, False), LINE)
    yield layer("avgpool-divisor", partial(nn.AvgPool2d, 2, divisor_override=3), IMAGE)
    yield layer("avgpool3d", partial(nn.AvgPool3d, 2), VOLUME)
    yield layer("maxpool-dilated", partial(nn.MaxPool1d, 3, 1, 1, 2), LINE)
    yield layer("maxpool-places", partial(nn.MaxPool2d, 2, return_indices=True), FIXED)
    yield layer("lppool", partial(nn.LPPool1d, 2, 3), LINE)
    for kind, size in product(("Avg", "Max"), (1, (7, 2), (3, 5))):
        name = f"adaptive-{kind.lower()}-{size if size == 1 else size[0]}"
        yield layer(name, partial(getattr(nn, f"Adaptive{kind}Pool2d"), size), IMAGE if size == 1 else FIXED)
    yield layer("adaptive-avg-of-free-size", partial(nn.AdaptiveAvgPool1d, 4), real(-3, 4, -12))


def padding():
    for mode in ("constant", "reflect", "replicate", "circular"):
        yield case(f"pad-{mode}", partial(functional.pad, pad=(2, 1, 0, 3), mode=mode), IMAGE)
    yield case("pad-negative", partial(functional.pad, pad=(-1, 2), value=1.5), LINE)
    yield case("pad-to-multiple", lambda x: functional.pad(x, (0, -x.shape[-1] % 4)), LINE)
    yield case("unfold-patches", partial(functional.unfold, kernel_size=2, stride=3, padding=1), FIXED)
    yield case("unfold-frames", lambda x: x.unfold(2, 4, 3), real(-3, 2, 13))
    yield case("fold", partial(functional.fold, output_size=(3, 4), kernel_size=2), real(-3, 8, 6))
    yield case("pixel_shuffle", partial(functional.pixel_shuffle, upscale_factor=2), IMAGE)
    yield case("pixel_unshuffle", partial(functional.pixel_unshuffle, downscale_factor=2), FIXED)


def resizing():
    for mode in ("nearest", "nearest-exact", "bilinear", "bicubic"):
        resize = partial(functional.interpolate, mode=mode)
        for scale in (2, 0.5, 1.7):
            yield case(f"resize-{mode}-by-{scale}", partial(resize, scale_factor=scale), IMAGE)
        yield case(f"resize-{mode}-to-size", partial(resize, size=(46, 22)), FIXED)
        yield case(f"resize-{mode}-from-free-size", partial(resize, size=(46, 22)), IMAGE)
        yield case(f"resize-{mode}-to-one", partial(resize, size=(1, 5)), FIXED)
    for mode in ("bilinear", "bicubic"):
        resize = partial(functional.interpolate, mode=mode)
        yield case(f"resize-{mode}-corners", partial(resize, scale_factor=1.5, align_corners=True), IMAGE)
        yield case(f"resize-{mode}-antialias", partial(resize, size=(5, 9), antialias=True), FIXED)
    resize = functional.interpolate
    yield case("resize-nearest-recomputed", partial(resize, scale_factor=1.3, recompute_scale_factor=True), FIXED)
    yield case("resize-nearest-by-1.05", partial(resize, scale_factor=1.05), IMAGE)
    yield case("resize-nearest-line", partial(resize, size=82), LINE)
    yield case("resize-nearest-volume", partial(resize, size=(7, 74, 3)), VOLUME)
    yield case("resize-nearest-to-another", lambda x, y: resize(x, y.shape[2:]) + y, IMAGE, real(-3, 4, -32, -21))
    yield case("resize-linear", partial(resize, scale_factor=2.5, mode="linear"), LINE)
    yield case("resize-trilinear", partial(resize, scale_factor=2, mode="trilinear"), VOLUME)
    yield case("resize-area", partial(resize, size=(7, 13), mode="area"), FIXED)
    grid = real(-3, 5, 6, 2, within=(-1.4, 1.4))
    for mode, outside in (("bilinear", "zeros"), ("nearest", "border"), ("bicubic", "reflection")):
        sample = partial(functional.grid_sample, mode=mode, padding_mode=outside, align_corners=mode == "nearest")
        yield case(f"grid_sample-{mode}-{outside}", sample, FIXED, grid)
    yield case("affine_grid", lambda x: functional.affine_grid(x, [x.shape[0], 1, 4, 5], False), real(-3, 2, 3))


CASES = [*convolutions(), *pooling(), *padding(), *resizing()]
