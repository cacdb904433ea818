"""Round a convolution's weights so that their errors cancel, before a quantiser would round each to its nearest."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.operators import constant
from modelkiln.conversion.core.tensors import Array


class BalanceRoundingPass(ir.passes.InPlacePass):
    """Put these layers' weights on a grid of `steps` either side of zero, with a scale for each filter.

    Neighbouring pixels are alike, and features behind a ReLU are all positive. So the sum of a kernel's errors, and
    of a filter's, counts for far more than any one of them.
    """

    def __init__(self, layers: Collection[ir.Node], steps: int) -> None:
        self._layers, self._steps = layers, steps

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        editor = GraphEditor(model, "rounded")
        convolutions = [node for node in model.graph if node in self._layers and node.op_type == "Conv"]
        for node in convolutions:
            if (weights := constant(node.inputs[1])) is not None and weights.size:
                node.replace_input_with(1, editor.constant(self._rounded(weights)))
        return ir.passes.PassResult(model, modified=bool(convolutions))

    def _rounded(self, weights: Array) -> Array:
        kernels = weights.reshape(*weights.shape[:2], -1).astype(np.float64)
        scale = np.maximum(np.abs(kernels).max((1, 2), keepdims=True), np.finfo(np.float32).tiny) / self._steps
        exact = kernels / scale
        by_kernel = _balanced(np.round(exact), exact)
        by_filter = _balanced(*(each.reshape(len(weights), -1) for each in (by_kernel, exact)))
        return np.asarray(by_filter.reshape(exact.shape) * scale, weights.dtype).reshape(weights.shape)


def _balanced(rounded: Array, exact: Array) -> Array:
    """Round the other way those values that are nearest to it, until a row's errors add up to half a step or less."""
    errors = rounded - exact
    excess = np.round(errors.sum(-1, keepdims=True))
    ranks = np.argsort(np.argsort(-errors * np.sign(excess), -1, kind="stable"), -1)
    return np.asarray(rounded - np.sign(excess) * (ranks < np.abs(excess)))
