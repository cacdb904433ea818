"""Facts about ONNX nodes that several layers need."""

import copy
from collections.abc import Iterable

import onnx
import onnx_ir as ir

from modelkiln.conversion.core.tensors import Array

RECURRENT = {"GRU", "LSTM", "RNN"}
LAYERS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", *RECURRENT}
DECISIONS = {
    *("ArgMax", "ArgMin", "Ceil", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "NonMaxSuppression"),
    *("Round", "Sign", "TopK"),
}
_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_PLUGIN_DOMAINS = ("", "trt", "trt.plugins", "tensorrt")
_STANDARD_DOMAINS = ("", "ai.onnx.ml")


def constant(value: ir.Value | None) -> Array | None:
    tensor = ir.convenience.get_const_tensor(value) if value is not None else None
    if isinstance(tensor, ir.ExternalTensor):
        tensor = copy.copy(tensor)  # Once read, it would keep a descriptor and a mapping of the whole file.
    return tensor.numpy() if tensor is not None else None


def input_at(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def label(node: ir.Node) -> str:
    """A node's name for messages. One without a name goes by its first output."""
    return node.name or str(node.outputs[0].name)


def is_standard(node: ir.Node) -> bool:
    return node.domain in _STANDARD_DOMAINS and onnx.defs.has(node.op_type, node.domain)


def may_be_a_plugin(node: ir.Node) -> bool:
    """Whether it looks like a TensorRT plugin. TensorRT looks for one whenever it does not know an operator."""
    is_marked = node.op_type.endswith(("_TRT", "Plugin")) or "plugin_version" in node.attributes
    return not is_standard(node) and (is_marked or node.domain.lower() in _PLUGIN_DOMAINS)


def bodies_of(node: ir.Node) -> list[ir.Graph]:
    return [attribute.as_graph() for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def operands_of(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and the tensors that its subgraphs use."""
    nodes = [node, *(inner for body in bodies_of(node) for inner in body.all_nodes())]
    return [value for each in nodes for value in each.inputs if value is not None]


def computed_from(graph: ir.Graph, sources: Iterable[ir.Value], *, by_value: bool = False) -> set[ir.Value]:
    """The sources and the graph's tensors that depend on them; `by_value` leaves out those that only use a shape."""
    reached = set(sources)
    for node in graph:
        if not (by_value and node.op_type in ("Shape", "Size")) and not reached.isdisjoint(operands_of(node)):
            reached.update(node.outputs)
    return reached


def is_a_decision(node: ir.Node) -> bool:
    """Whether a node ranks, compares or rounds real numbers, so that a tiny change can flip its result."""
    is_real = [
        bool(value and value.dtype and value.dtype.is_floating_point()) for value in (*node.inputs, *node.outputs)
    ]
    if node.op_type == "Cast":
        return is_real == [True, False]
    return node.op_type in (*DECISIONS, "Equal") and any(is_real)


def random_nodes(model: ir.Model) -> list[str]:
    return [f"{node.op_type} at {label(node)}" for node in model.graph.all_nodes() if is_random(node)]


def is_random(node: ir.Node) -> bool:
    if node.op_type == "Dropout" and input_at(node, 2) is not None:
        training = constant(node.inputs[2])
        return training is None or bool(training)
    return node.op_type in _RANDOM
