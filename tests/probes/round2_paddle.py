import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional

from tests.probes.paddle_uploads import Calling, upload
from tests.probes.probe import probe
from tests.support import noise

ROWS = {"x": ([-1, 4], "float32")}
SEQUENCES = {"x": ([-1, 2, -1], "float32")}


@probe(refused="softplus")
def softplus_with_a_threshold(folder):
    """Past its threshold, softplus is a straight line."""
    return upload(folder, nn.Softplus(beta=0.1, threshold=3), ROWS, [noise(5, 4) * 50])


@probe
def normalising_tiny_vectors(folder):
    """The epsilon shows only on vectors that are nearly zero."""
    layer = Calling(lambda x: functional.normalize(x, epsilon=1e-8))
    return upload(folder, layer, ROWS, [noise(2, 4) * np.float32(1e-9)], [np.zeros((1, 4), np.float32)])


@probe
def remainder_of_negative_reals(folder):
    """The remainder takes the divisor's sign."""
    return upload(folder, Calling(lambda x: x % 360.0), ROWS, [noise(3, 4) * 500])


@probe(warned="differs on")
def shift_longer_than_the_sequence(folder):
    """A roll by 5 of a sequence that may be shorter."""
    layer = Calling(lambda x: paddle.roll(x, 5, 2))
    return upload(folder, layer, SEQUENCES, *([noise(1, 2, length)] for length in (9, 5, 3)))


@probe(refused="does not match")
def same_padding_with_a_wide_stride(folder):
    """A stride above the kernel, on any length."""
    layer = nn.Conv2D(1, 2, 2, stride=5, padding="SAME")
    return upload(folder, layer, {"x": ([-1, 1, -1, -1], "float32")}, *([noise(1, 1, n, 10)] for n in (4, 10, 11)))


@probe
def sorting_with_ties(folder):
    """Equal scores keep their order."""
    layer = Calling(lambda x: paddle.argsort(x, descending=True, stable=True))
    return upload(folder, layer, ROWS, [np.float32([[1, 3, 3, 1], [0, 0, 0, 0]])])


@probe
def marker_that_is_blanked(folder):
    """Readings of -9999 are missing."""
    layer = Calling(lambda x: paddle.where(x == -9999, paddle.zeros_like(x), x).cumsum(1))
    return upload(folder, layer, ROWS, [np.float32([[1, -9999, 2, 3]])])
