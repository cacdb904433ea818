"""Make a channels-last model take or give images channels first."""

from collections.abc import Collection

import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


class ChannelsFirstIoPass(ir.passes.InPlacePass):
    """Add a Transpose after each of these inputs and before each of these outputs, so that callers use NCHW."""

    def __init__(self, inputs: Collection[str], outputs: Collection[str]) -> None:
        self._inputs, self._outputs = inputs, outputs

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph, editor = model.graph, GraphEditor(model, "layout")
        for value in (value for value in graph.inputs if value.name in self._inputs and value.uses()):
            users, transposed = value.uses(), editor.before(graph[0], "Transpose", value, perm=TO_NHWC)
            for user, position in users:
                user.replace_input_with(position, transposed)
        for position, value in enumerate(list(graph.outputs)):
            if value.name in self._outputs:
                graph.append(node := editor.node("Transpose", value, perm=TO_NCHW))
                node.outputs[0].type, graph.outputs[position] = value.type, node.outputs[0]
        return ir.passes.PassResult(model, modified=bool(self._inputs or self._outputs))
