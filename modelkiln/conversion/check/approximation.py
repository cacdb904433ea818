"""Find the tensors that runtimes give only to an absolute error, however small they are, such as a sigmoid's."""

import onnx_ir as ir

_APPROXIMATED = {"Sigmoid", "Tanh", "Erf", "Elu", "Selu", "Softplus", "LSTM", "GRU"}
_KEEPS_SCALE = {
    *("Cast", "Concat", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
}


def approximated_outputs(model: ir.Model) -> set[str]:
    found: set[ir.Value | None] = set()
    for node in model.graph:
        if node.op_type in _APPROXIMATED or (node.op_type in _KEEPS_SCALE and not found.isdisjoint(node.inputs)):
            found.update(node.outputs)
    return {str(value.name) for value in found if value}
