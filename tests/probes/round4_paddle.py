import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional

from tests.probes.paddle_uploads import Calling, upload
from tests.probes.probe import probe
from tests.support import noise

ROWS = {"x": ([-1, 4], "float32")}


@probe(refused="does not match")
def shrinking_at_its_threshold(folder):
    """Soft shrinkage and a clipped line, with bounds beyond ordinary values."""
    layer = Calling(lambda x: x + functional.softshrink(x, 250.0) + functional.hardtanh(x, -300.0, 400.0))
    return upload(folder, layer, ROWS, [np.float32([[250, -250, 400, -1000]])])


@probe(warned="all zero")
def atan2_on_the_axes(folder):
    """Headings of vectors with a zero component."""
    layer = Calling(lambda x: paddle.atan2(x[:, :2], x[:, 2:]))
    return upload(folder, layer, ROWS, [np.float32([[0, 1, -1, 0], [0, -2, 0, 0]])])


@probe
def mish_and_silu_far_out(folder):
    """Activations whose plain formulas overflow."""
    return upload(folder, Calling(lambda x: functional.mish(x) + functional.silu(x)), ROWS, [noise(3, 4) * 300])


@probe
def adaptive_pooling_of_an_odd_size(folder):
    """Seven steps into three windows, which overlap."""
    return upload(folder, nn.AdaptiveAvgPool2D(3), {"x": ([-1, 1, 7, 7], "float32")}, [noise(2, 1, 7, 7)])


@probe(refused="paddle2onnx")
def bilinear_resize_to_one_pixel(folder):
    """Half-pixel resizing of a side that becomes one pixel long."""
    layer = Calling(lambda x: functional.interpolate(x, scale_factor=0.25, mode="bilinear"))
    feeds = ([noise(1, 1, size, 16)] for size in (16, 4, 7, 13))
    return upload(folder, layer, {"x": ([-1, 1, -1, -1], "float32")}, *feeds)
