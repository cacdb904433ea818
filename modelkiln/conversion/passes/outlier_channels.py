"""Take a few large channels out of a matrix product, so that the scale of the others need not cover them."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.operators import constant, label
from modelkiln.conversion.core.tensors import Array


def weights_by_channel(layer: ir.Node) -> Array | None:
    """A matrix product's weights with a row for each channel of its input, or None if it has no such weights."""
    is_plain = layer.op_type in ("Gemm", "MatMul") and not layer.attributes.get_int("transA")
    weights = constant(layer.inputs[1]) if is_plain and layer.attributes.get_float("alpha", 1) == 1 else None
    if weights is None or weights.ndim != 2:
        return None
    return weights.T if layer.attributes.get_int("transB") else weights


class SplitOutlierChannelsPass(ir.passes.FunctionalPass):
    """Compute a layer as the sum of two products: a narrow one of the given channels, and one of all the others.

    `channels` has their numbers for each layer, by its label. The model computes what it did.
    """

    def __init__(self, channels: Mapping[str, Array]) -> None:
        self._channels = channels
        self.narrow_products: list[str] = []  # Once it has run: their labels. They are to stay in float32.

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        model = model.clone()
        editor = GraphEditor(model, "outliers")
        for layer in [node for node in model.graph if label(node) in self._channels]:
            layer.name = label(layer)
            self._split(layer, self._channels[layer.name], editor)
        RemoveUnusedNodesPass()(model)
        return ir.passes.PassResult(model, modified=bool(self._channels))

    def _split(self, layer: ir.Node, channels: Array, editor: GraphEditor) -> None:
        features, weights, result = layer.inputs[0], weights_by_channel(layer), layer.outputs[0]
        assert features is not None and weights is not None
        kept = np.ones(len(weights), weights.dtype)
        kept[channels] = 0
        others, rest = editor.before(layer, "Mul", features, kept), weights * kept[:, None]
        others.type, others.shape = features.type, features.shape
        layer.replace_input_with(0, others)
        layer.replace_input_with(1, editor.constant(rest.T.copy() if layer.attributes.get_int("transB") else rest))
        narrow = editor.node("MatMul", editor.before(layer, "Gather", features, channels, axis=-1), weights[channels])
        self.narrow_products.append(label(narrow))
        total = editor.node("Add", narrow.outputs[0], narrow.outputs[0])
        layer.append([narrow, total])
        editor.hand_over(result, total.outputs[0])
        total.replace_input_with(1, result)
