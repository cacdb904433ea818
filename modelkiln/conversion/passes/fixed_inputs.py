"""Turn inputs into initializers."""

from collections.abc import Mapping

import onnx_ir as ir


class FixInputsPass(ir.passes.InPlacePass):
    """Give these inputs their content for good: the caller's constants, or weights that went round a converter."""

    def __init__(self, contents: Mapping[str, ir.TensorProtocol]) -> None:
        self._contents = contents

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        fixed = [value for value in graph.inputs if value.name in self._contents]
        graph.inputs[:] = [value for value in graph.inputs if value.name not in self._contents]
        for value in fixed:
            value.const_value = self._contents[str(value.name)]
            value.shape = ir.Shape(value.const_value.shape.numpy())
            graph.register_initializer(value)
        return ir.passes.PassResult(model, modified=bool(fixed))
