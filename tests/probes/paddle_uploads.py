"""Uploads of Paddle layers. The layer itself, run eagerly in eval mode, says what they mean."""

import paddle
from paddle.static import InputSpec

from tests.probes.probe import Upload


def upload(folder, layer, specs, *feeds):
    """`specs` has each input's shape and type by name. Each feed is a list of arrays in that order."""
    layer.eval()
    calls = []
    for feed in feeds:
        results = layer(*map(paddle.to_tensor, feed))
        results = results if isinstance(results, tuple | list) else [results]
        calls.append((dict(zip(specs, feed, strict=True)), [each.numpy() for each in results]))
    inputs = [InputSpec(shape, dtype, name) for name, (shape, dtype) in specs.items()]
    paddle.jit.save(paddle.jit.to_static(layer, inputs, full_graph=True), str(folder / "upload/inference"))
    return Upload(folder / "upload", calls)


class Calling(paddle.nn.Layer):
    """A layer that calls a function of one tensor."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
