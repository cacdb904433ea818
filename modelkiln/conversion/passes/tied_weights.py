"""Keep one copy of a table of embeddings that is also a layer's weights."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor
from modelkiln.conversion.core.operators import constant
from modelkiln.conversion.passes.node_rewrite import NodeRewritePass


class TieTransposedWeightsPass(NodeRewritePass):
    """Multiply by a table itself where the export holds a transposed copy, as a language model's head does.

    Gemm takes its weights transposed. A Transpose node would hide from a quantiser that they are weights.
    """

    operators = ("MatMul",)
    _tables: Collection[ir.Value] = ()

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        looked_up = (node.inputs[0] for node in model.graph if node.op_type == "Gather")
        self._tables = dict.fromkeys(value for value in looked_up if value is not None and value.is_initializer())
        return super().call(model)

    def rewrite(self, node: ir.Node, editor: GraphEditor) -> bool:
        features, table = node.inputs[0], _table_behind(node, self._tables)
        if features is None or features.shape is None or table is None or table.shape is None:
            return False
        rows = editor.before(node, "Flatten", features, axis=len(features.shape) - 1)
        scores = editor.before(node, "Gemm", rows, table, transB=1)
        leading = editor.before(node, "Slice", editor.before(node, "Shape", features), [0], [len(features.shape) - 1])
        shape = editor.before(node, "Concat", leading, list(table.shape.numpy()[:1]), axis=0)
        editor.hand_over(node.outputs[0], editor.before(node, "Reshape", scores, shape))
        return True


def _table_behind(layer: ir.Node, tables: Collection[ir.Value]) -> ir.Value | None:
    """The table whose transpose is this layer's matrix of real numbers."""
    weights = layer.inputs[1]
    if weights is None or not weights.is_initializer() or weights.shape is None or len(weights.shape) != 2:
        return None
    turned = weights.shape.numpy()[::-1]
    for table in (table for table in tables if table.shape == turned):
        own, other = constant(table), constant(weights)
        if own is not None and other is not None and own.dtype == np.float32 and np.array_equal(own, other.T):
            return table
    return None
