"""Fuse a Pad into the MaxPool after it."""

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.operators import constant, input_at
from modelkiln.conversion.passes.node_rewrite import NodeRewritePass, sole_producer


class FusePadIntoMaxPoolPass(NodeRewritePass):
    """Replace Relu, Pad, MaxPool with Relu and a padded MaxPool. After a ReLU, zeros never win a maximum."""

    operators = ("MaxPool",)

    def rewrite(self, node: ir.Node, editor: GraphEditor) -> bool:
        pad, settings = sole_producer(node.inputs[0], "Pad"), node.attributes
        amounts = constant(input_at(pad, 1)) if pad else None
        if pad is None or amounts is None or not _pads_a_relu_with_zeros(pad) or not _is_plain(node):
            return False
        sides, window = amounts.reshape(2, -1), list(settings.get_ints("kernel_shape") or ())
        total = sides[:, 2:] + np.reshape(settings.get_ints("pads") or [0] * 2 * len(window), (2, -1))
        if sides[:, :2].any() or sides.min() < 0 or (total >= window).any():
            return False
        settings.add(ir.AttrInt64s("pads", total.ravel().tolist()))
        node.replace_input_with(0, pad.inputs[0])
        return True


def _pads_a_relu_with_zeros(pad: ir.Node) -> bool:
    source = pad.inputs[0].producer() if pad.inputs[0] else None
    is_zeros = not any(pad.inputs[2:]) and pad.attributes.get_string("mode", "constant") == "constant"
    return is_zeros and source is not None and source.op_type == "Relu"


def _is_plain(pool: ir.Node) -> bool:
    settings = pool.attributes
    is_explicit = settings.get_string("auto_pad", "NOTSET") == "NOTSET" and not settings.get_int("ceil_mode")
    return is_explicit and len(pool.outputs) == 1 and max(settings.get_ints("dilations") or [1]) == 1
