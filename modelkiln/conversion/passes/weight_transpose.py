"""Fuse a Transpose before a flattening into the weights after it."""

import math

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.operators import constant
from modelkiln.conversion.core.tensors import Array
from modelkiln.conversion.passes.node_rewrite import NodeRewritePass, sole_producer


class FuseTransposeIntoWeightsPass(NodeRewritePass):
    """Drop the Transpose of features that are then flattened and multiplied, and reorder the weights' rows instead."""

    operators = ("Gemm", "MatMul")

    def rewrite(self, node: ir.Node, editor: GraphEditor) -> bool:
        reshape, weights = sole_producer(node.inputs[0], "Reshape"), _own_weights(node)
        transpose = sole_producer(reshape.inputs[0], "Transpose") if reshape else None
        if reshape is None or transpose is None or weights is None:
            return False
        order, target = list(transpose.attributes.get_ints("perm") or [1]), constant(reshape.inputs[1])
        sizes = [size for size in (transpose.outputs[0].shape or ())[1:] if isinstance(size, int)]
        is_flattened = target is not None and len(target) == 2 and target[1]
        if order[0] or not is_flattened or len(sizes) != len(order) - 1 or math.prod(sizes) != len(weights):
            return False
        rows = np.arange(len(weights)).reshape(sizes).transpose(np.argsort(order[1:])).ravel()
        node.replace_input_with(1, editor.constant(weights[rows]))
        reshape.replace_input_with(0, transpose.inputs[0])
        return True


def _own_weights(layer: ir.Node) -> Array | None:
    """The layer's matrix, if it is constant, serves nothing else, and is used as it is."""
    value, is_transposed = layer.inputs[1], layer.attributes.get_int("transA") or layer.attributes.get_int("transB")
    weights = constant(value) if value is not None and len(value.uses()) == 1 and not is_transposed else None
    return weights if weights is not None and weights.ndim == 2 else None
