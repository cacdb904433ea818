"""Store a quantised model's weights as uint8.

On x86 processors without VNNI, ONNX Runtime's product of uint8 activations and int8 weights saturates, and the
results are off by many steps. With both unsigned it is exact.
"""

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.operators import constant, input_at


def make_weights_unsigned(model: ir.Model) -> None:
    editor = GraphEditor(model, "unsigned")
    for node in model.graph.all_nodes():
        if node.op_type != "DequantizeLinear":
            continue
        weights, zero = constant(node.inputs[0]), constant(input_at(node, 2))
        if weights is not None and zero is not None and weights.dtype == np.int8:
            for position, signed in ((0, weights), (2, zero)):
                node.replace_input_with(position, editor.constant(np.asarray(signed.astype(np.int16) + 128, np.uint8)))
