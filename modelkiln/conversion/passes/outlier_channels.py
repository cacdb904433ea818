"""Tame the few large channels of a matrix product's input, so that the scale of the others need not cover them."""

from collections.abc import Mapping
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Outliers:
    """What to do about the large channels of one tensor."""

    divisors: Array  # For each channel. The weights are multiplied by the same.
    apart: Array  # The numbers of the channels that get a narrow product of their own.


class SmoothOutlierChannelsPass(ir.passes.FunctionalPass):
    """Move some of each channel's size from a layer's input into its weights, and take the largest channels apart.

    `outliers` is by the layers' labels. Layers that share an input must have the same. The model computes what it did.
    """

    def __init__(self, outliers: Mapping[str, Outliers]) -> None:
        self._outliers = outliers
        self.narrow_products: list[str] = []  # Once it has run: their labels. They are to stay in float32.

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        model = model.clone()
        editor, smoothed = GraphEditor(model, "outliers"), dict[ir.Value, ir.Value]()
        for layer in [node for node in model.graph if label(node) in self._outliers]:
            layer.name = label(layer)
            features, weights, own = layer.inputs[0], weights_by_channel(layer), self._outliers[layer.name]
            assert features is not None and weights is not None
            kept = np.isin(np.arange(len(weights)), own.apart, invert=True)
            if features not in smoothed:
                smoothed[features] = editor.before(layer, "Mul", features, (kept / own.divisors).astype(weights.dtype))
                smoothed[features].type, smoothed[features].shape = features.type, features.shape
            rest = (weights * (kept * own.divisors)[:, None]).astype(weights.dtype)
            layer.replace_input_with(0, smoothed[features])
            layer.replace_input_with(1, editor.constant(rest.T.copy() if layer.attributes.get_int("transB") else rest))
            if own.apart.size:
                self._add_narrow_product(
                    layer, editor.before(layer, "Gather", features, own.apart, axis=-1), weights[own.apart], editor
                )
        RemoveUnusedNodesPass()(model)
        return ir.passes.PassResult(model, modified=bool(self._outliers))

    def _add_narrow_product(self, layer: ir.Node, channels: ir.Value, weights: Array, editor: GraphEditor) -> None:
        """It is added after any bias, since ONNX Runtime fuses that only into the product that it follows."""
        last = _bias_of(layer) or layer
        narrow, result = editor.node("MatMul", channels, weights), last.outputs[0]
        self.narrow_products.append(label(narrow))
        total = editor.node("Add", narrow.outputs[0], narrow.outputs[0])
        last.append([narrow, total])
        editor.hand_over(result, total.outputs[0])
        total.replace_input_with(1, result)


def _bias_of(layer: ir.Node) -> ir.Node | None:
    result = layer.outputs[0]
    if result.is_graph_output() or len(result.uses()) != 1:
        return None
    (user,) = result.consumers()
    has_a_constant = any(value is not None and value.is_initializer() for value in user.inputs)
    return user if user.op_type == "Add" and user.graph is layer.graph and has_a_constant else None
