"""Add a little noise to every result that another implementation may round differently."""

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.operators import LAYERS
from modelkiln.conversion.passes.node_rewrite import NodeRewritePass

_NOISE = 2**-19  # Sixteen steps of float32. The order of a long sum moves it by a few.
_SIGMOID_FLOOR = np.array(2**-4, np.float32)  # Times the noise, it is ONNX Runtime's error, however small the result.
_SUMS = {
    *LAYERS,
    *("AveragePool", "BatchNormalization", "CumSum", "GlobalAveragePool", "GridSample", "GroupNormalization"),
    *("InstanceNormalization", "LayerNormalization", "LogSoftmax", "ReduceLogSumExp", "ReduceMean", "ReduceSum"),
}
_FUNCTIONS = {
    *("Acos", "Asin", "Atan", "Cos", "Elu", "Erf", "Exp", "Gelu", "Log", "LpNormalization", "Pow", "ReduceL2"),
    *("Selu", "Sigmoid", "Sin", "Softmax", "Softplus", "Tan", "Tanh"),
}


class RoundingNoisePass(NodeRewritePass):
    """Make each run of a model round differently. Exact zeros, and the operators that IEEE 754 defines, stay exact."""

    operators = _SUMS | _FUNCTIONS | {"Resize"}
    enters_subgraphs = True

    def __init__(self) -> None:
        self._seed = 0

    def rewrite(self, node: ir.Node, editor: GraphEditor) -> bool:
        exact = node.outputs[0]
        is_a_copy = node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") == "nearest"
        if is_a_copy or not exact.name or exact.dtype != ir.DataType.FLOAT:
            return False
        noisy = editor.node("Identity", np.zeros((), np.float32))
        node.append(noisy)
        editor.hand_over(exact, noisy.outputs[0])
        scale = exact
        if node.op_type not in _FUNCTIONS:  # A small sum carries the rounding of the large terms that cancelled in it.
            typical = editor.before(noisy, "ReduceMean", editor.before(noisy, "Abs", exact), keepdims=0)
            signed = editor.before(noisy, "Mul", editor.before(noisy, "Sign", exact), typical)
            scale = editor.before(noisy, "Add", exact, signed)
        elif node.op_type == "Sigmoid":
            scale = editor.before(noisy, "Add", exact, _SIGMOID_FLOOR)
        self._seed += 1
        share = editor.before(noisy, "RandomUniformLike", exact, low=-_NOISE, high=_NOISE, seed=float(self._seed))
        result = editor.before(noisy, "Add", exact, editor.before(noisy, "Mul", scale, share))
        noisy.replace_input_with(0, editor.before(noisy, "Abs", result) if node.op_type == "Sigmoid" else result)
        return True
