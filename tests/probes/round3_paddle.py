import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional

from tests.probes.paddle_uploads import Calling, upload
from tests.probes.probe import probe
from tests.support import noise

ROWS = {"x": ([-1, 4], "float32")}


@probe
def log_sum_exp_of_large_scores(folder):
    """The plain formula overflows."""
    return upload(folder, Calling(lambda x: paddle.logsumexp(x, 1)), ROWS, [noise(2, 4) * 200])


@probe
def floor_of_a_true_quotient(folder):
    """The author's own way through float32, which the repair of integer division must not change."""
    layer = Calling(lambda x: (x.astype("float32") / paddle.full_like(x, 7).astype("float32")).floor().astype("int64"))
    return upload(folder, layer, {"x": ([-1, 2], "int64")}, [np.int64([[2**30 + 3, -8]])])


@probe(warned="2^53")
def sum_of_large_integers(folder):
    """Counters beyond what float32 and float64 hold."""
    layer = Calling(lambda x: (x.sum(1), x.max(1)))
    return upload(folder, layer, {"x": ([-1, 2], "int64")}, [np.int64([[2**55 + 1, 2]])])


@probe(warned="hold 37.25")
def hard_functions_at_their_corners(folder):
    """Thresholds that a value may equal."""
    layer = Calling(lambda x: functional.hardshrink(x, 37.25) + functional.thresholded_relu(x, 37.25))
    return upload(folder, layer, ROWS, [np.float32([[37.25, -37.25, 38, 1]])])


@probe
def instance_norm_of_one_step(folder):
    """A sequence of one step has no variance."""
    feeds = ([noise(1, 2, length)] for length in (5, 2, 1))
    return upload(folder, nn.InstanceNorm1D(2), {"x": ([-1, 2, -1], "float32")}, *feeds)
