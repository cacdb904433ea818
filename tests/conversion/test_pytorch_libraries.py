"""Operators from other libraries: our kernels for torchvision's, and the refusal of the rest."""

import itertools
import math
import zipfile

import numpy as np
import pytest
import torch

from modelkiln.conversion.sources.pytorch import libraries, torchvision_kernels
from tests.support import assert_close, convert, noise
from tests.sweep_pytorch import detection

MAPS = noise(2, 4, 5, 6)


def overlap(one, other):
    sides = [max(min(one[at + 2], other[at + 2]) - max(one[at], other[at]), 0) for at in (0, 1)]
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (one, other))
    return math.prod(sides) and math.prod(sides) / (areas - math.prod(sides))


def plain_nms(boxes, scores, threshold):
    kept = []
    for at in sorted(range(len(scores)), key=lambda at: -scores[at]):
        kept += [at] * all(overlap(boxes[at], boxes[other]) <= threshold for other in kept)
    return np.array(kept)


def between_pixels(image, y, x):
    """Bilinear interpolation, with zeros around the image."""
    near = itertools.product(*((math.floor(at), math.floor(at) + 1) for at in (y, x)))
    inside = [(row, column) for row, column in near if 0 <= row < image.shape[-2] and 0 <= column < image.shape[-1]]
    return sum(image[..., row, column] * (1 - abs(y - row)) * (1 - abs(x - column)) for row, column in inside)


def plain_roi_align(maps, regions, scale, rows, columns, ratio, is_aligned):
    result = np.zeros((len(regions), maps.shape[1], rows, columns), np.float32)
    for number, row, column in np.ndindex(len(regions), rows, columns):
        image, (left, top, right, bottom) = maps[int(regions[number, 0])], regions[number, 1:] * scale - is_aligned / 2
        height, width = (size if is_aligned else max(size, 1) for size in (bottom - top, right - left))
        down, across = (ratio or max(math.ceil(size), 0) for size in (height / rows, width / columns))
        for i, j in np.ndindex(down, across):
            y, x = (
                top + (row + (i + 0.5) / down) * height / rows,
                left + (column + (j + 0.5) / across) * width / columns,
            )
            if -1 <= y <= image.shape[1] and -1 <= x <= image.shape[2]:
                sample = between_pixels(image, *np.clip([y, x], 0, np.array(image.shape[1:]) - 1))
                result[number, :, row, column] += sample / down / across
    return result


def plain_roi_pool(maps, regions, scale, rows, columns):
    result = np.zeros((len(regions), maps.shape[1], rows, columns), np.float32)
    for number, row, column in np.ndindex(len(regions), rows, columns):
        left, top, right, bottom = (round(corner * scale) for corner in regions[number, 1:])
        is_in = []
        for start, end, place, bins, size in ((top, bottom, row, rows, 5), (left, right, column, columns, 6)):
            length, pixels = max(end - start + 1, 1), np.arange(size) - start
            is_in.append(((pixels + 1) * bins > place * length) & (pixels * bins < (place + 1) * length))
        if (window := maps[int(regions[number, 0])][:, np.outer(*is_in)]).size:
            result[number, :, row, column] = window.max(1)
    return result


def plain_deform_conv2d(x, weight, offset, mask, bias, *settings):
    strides, pads, dilations, (groups, offset_groups, _) = *np.reshape(settings[:6], (3, 2)), settings[6:]
    result = np.zeros((len(x), len(weight), *offset.shape[2:]), np.float32) + bias[:, None, None]
    for image, out, *place, own, down, across in np.ndindex(*result.shape, *weight.shape[1:]):
        channel = out // (len(weight) // groups) * weight.shape[1] + own
        tap = (channel // (x.shape[1] // offset_groups) * weight.shape[2] + down) * weight.shape[3] + across
        at = place * strides - pads + [down, across] * dilations + offset[image, 2 * tap : 2 * tap + 2, *place]
        sample = between_pixels(x[image, channel], *at) * mask[image, tap, *place]
        result[image, out, *place] += weight[out, own, down, across] * sample
    return result


def calls():
    random = np.random.default_rng(0)
    boxes, regions = (make(random, [20]).astype(np.float32) for make in (detection.corners, detection.regions))
    yield plain_nms, (boxes, noise(20).round(), 0.2)
    for ratio, is_aligned in itertools.product((0, 2), (False, True)):
        yield plain_roi_align, (MAPS, regions, 0.5, 3, 2, ratio, is_aligned)
    yield plain_roi_pool, (MAPS, regions, 0.5, 2, 4)
    weights = noise(4, 2, 3, 2), 2 * noise(2, 48, 2, 6), noise(2, 24, 2, 6), noise(4)
    yield plain_deform_conv2d, (MAPS, *weights, 2, 1, 0, 1, 1, 2, 2, 4, True)


@pytest.mark.parametrize(("plain", "arguments"), calls())
def test_our_kernel_agrees_with_the_definition_and_with_torchvision_where_that_is_installed(plain, arguments):
    name, expected = plain.__name__.removeprefix("plain_"), plain(*arguments)
    tensors = [torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in arguments]
    for library in (torchvision_kernels, *[torch.ops.torchvision] * libraries.has_torchvision()):
        result = getattr(library, name)(*tensors)
        assert_close(np.asarray(result[0] if isinstance(result, tuple) else result), expected)


class Calling(torch.nn.Module):
    def forward(self, x):
        return torch.ops.aten.atanh(x)


def with_operator(folder, kind, operator):
    """A sound file, as it is where the operator's library is installed."""
    path = folder / ("model.pt2" if kind == "export" else "model.pt")
    if kind == "export":
        torch.export.save(torch.export.export(Calling(), (torch.ones(2),)), path)
    else:
        torch.jit.trace(Calling(), torch.ones(2)).save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            old = b"ops.aten.atanh" if name.endswith(".json") else b"torch.atanh"
            archive.writestr(
                name, content.replace(old, f"ops.{operator}".encode()) if name.endswith((".json", ".py")) else content
            )
    return path


@pytest.mark.parametrize("kind", ["trace", "export"])
def test_another_librarys_operator_is_named_and_the_file_is_not_called_damaged(tmp_path, kind):
    result = convert(with_operator(tmp_path, kind, "torch_scatter.scatter_max"))
    result.failed("unsupported_op", "torch_scatter::scatter_max from torch_scatter")


@pytest.mark.parametrize("kind", ["trace", "export"])
def test_torchvisions_operators_on_files_are_never_run(tmp_path, kind):
    convert(with_operator(tmp_path, kind, "image.write_file")).failed("unsafe_model")


def test_our_own_kernels_are_reported_as_a_change_to_the_reference(tmp_path):
    torch.jit.trace(detection.Pooling(), torch.from_numpy(noise(1, 4, 9, 11))).save(tmp_path / "model.pt")
    changes = convert(tmp_path / "model.pt", dynamic_batch=False).passed().report.validation.reference_changes
    assert ("torchvision::roi_align" in " ".join(changes)) != libraries.has_torchvision()
