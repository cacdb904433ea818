"""Facts about ONNX nodes that several passes need."""

import onnx_ir as ir

from modelkiln.conversion.sources.interface import Array

_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def constant(value: ir.Value | None) -> Array | None:
    tensor = ir.convenience.get_const_tensor(value) if value is not None else None
    return tensor.numpy() if tensor is not None else None


def random_nodes(model: ir.Model) -> list[str]:
    bodies = [model.graph, *(function.graph for function in model.functions.values())]
    return [f"{node.op_type} at {node.name}" for body in bodies for node in body.all_nodes() if _is_random(node)]


def _is_random(node: ir.Node) -> bool:
    if node.op_type == "Dropout" and len(node.inputs) == 3 and node.inputs[2] is not None:
        training = constant(node.inputs[2])
        return training is None or bool(training)
    return node.op_type in _RANDOM
