import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional

from tests.probes.paddle_uploads import Calling, upload
from tests.probes.probe import probe
from tests.support import noise

ROWS = {"x": ([-1, 4], "float32")}


@probe
def log_sigmoid_far_below_zero(folder):
    """Scores that a sigmoid rounds to 0."""
    return upload(folder, Calling(functional.log_sigmoid), ROWS, [noise(3, 4) * 40])


@probe
def floor_division_of_negative_ids(folder):
    """Integers of either sign, and beyond float32."""
    ids = np.int64([[-7, 7, -1000, 5_000_000_999]])
    return upload(folder, Calling(lambda x: (x // 1000, x % 1000)), {"x": ([-1, 4], "int64")}, [ids])


@probe
def rounding_of_halves(folder):
    """Halves may round to even or away from zero."""
    return upload(folder, Calling(paddle.round), ROWS, [np.float32([[0.5, 1.5, 2.5, -0.5]])])


@probe
def padding_row_of_an_embedding(folder):
    """The row of the padding id gives zeros, whatever the table holds there."""
    layer = nn.Embedding(5000, 3, padding_idx=1234)
    layer.weight.set_value(noise(5000, 3))
    return upload(folder, layer, {"ids": ([-1, -1], "int64")}, [np.int64([[3, 1234, 4999]])])


@probe(warned="differs on")
def nearest_resize_to_one_size(folder):
    """Pictures of any size, at some of which a sampling point falls on a border."""
    layer = Calling(lambda x: functional.interpolate(x, size=[21, 21], mode="nearest"))
    feeds = [[noise(1, 1, size, size + 6)] for size in (7, 9, 27, 39, 57, 87)]
    return upload(folder, layer, {"x": ([-1, 1, -1, -1], "float32")}, *feeds)


@probe(refused="has the shape")
def pooling_that_rounds_up(folder):
    """With `ceil_mode`, the last window may begin in the padding."""
    layer = nn.AvgPool2D(2, 2, padding=1, ceil_mode=True, exclusive=False)
    feeds = [[noise(1, 1, size, size + 1)] for size in (2, 4, 7)]
    return upload(folder, layer, {"x": ([-1, 1, -1, -1], "float32")}, *feeds)


@probe
def dropout_that_scales_at_inference(folder):
    """In this mode dropout leaves a factor behind."""
    return upload(
        folder, nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.3, mode="downscale_in_infer")), ROWS, [noise(2, 4)]
    )


@probe
def outputs_of_one_shape(folder):
    """Eleven outputs, whose names sort otherwise than they count."""
    return upload(folder, Calling(lambda x: [x * float(factor + 2) for factor in range(11)]), ROWS, [noise(2, 4)])
