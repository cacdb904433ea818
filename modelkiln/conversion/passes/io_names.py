"""Name a model's inputs and outputs."""

from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.conversion.core.graph_editor import GraphEditor


class RenameIoPass(ir.passes.InPlacePass):
    """Give the graph's inputs and outputs these names, in order. Inner tensors that have them are renamed."""

    def __init__(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._names = (*inputs, *outputs)

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph, editor = model.graph, GraphEditor(model, "end")
        # Each name needs a tensor to itself. onnx-ir's OutputFixPass misses an output that is an initializer.
        for position, value in enumerate(list(graph.outputs)):
            if value.producer() is None or value in graph.outputs[:position]:
                copy = editor.node("Identity", value)
                copy.outputs[0].type = value.type
                graph.append(copy)
                graph.outputs[position] = copy.outputs[0]
        names = dict(zip((*graph.inputs, *graph.outputs), self._names, strict=True))
        inner = [value for node in graph.all_nodes() for value in node.outputs]
        for value in (*inner, *graph.initializers.values()):
            if value.name in self._names and value not in names:
                value.name = f"{value.name}_inner"
        for value, name in names.items():
            value.name = name
        return ir.passes.PassResult(model, modified=True)
