"""Find the tensors that hold complex numbers. PyTorch's exporters are told that none does."""

from collections.abc import Iterator

import onnx_ir as ir

from modelkiln.conversion.core.operators import bodies_of

DOMAIN = "modelkiln.complex"
PART_TYPES = {ir.DataType.COMPLEX64: ir.DataType.FLOAT, ir.DataType.COMPLEX128: ir.DataType.DOUBLE}
_MARKERS = {"Angle", "Complex", "Conj", "Fourier", "Imag", "Real"}
_REAL_RESULTS = {
    *("Abs", "Angle", "Equal", "Imag", "IsInf", "IsNaN", "Real", "ReduceL1", "ReduceL2"),
    *("SequenceLength", "Shape", "Size"),
}


def complex_values(model: ir.Model) -> set[ir.Value]:
    """The complex tensors and sequences of every graph."""
    nodes = list(model.graph.all_nodes())
    found = {value for graph in model.graphs() for value in graph.initializers.values() if is_complex_constant(value)}
    found |= {node.outputs[0] for node in nodes if _makes_complex_numbers(node)}
    links = [link for node in nodes for link in _links(node)]
    count = 0
    while count < len(found):  # A loop's variable may be real at first, and complex after one turn.
        count = len(found)
        for source, target in links:
            if source in found:
                found.add(target)
    return found


def is_marker(node: ir.Node) -> bool:
    """Whether it is one of the operators of `DOMAIN`. tf2onnx drops the domain when it moves a node into a branch."""
    return node.domain == DOMAIN or (not node.domain and node.op_type in _MARKERS)


def is_complex_constant(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.dtype in PART_TYPES


def stated_type(node: ir.Node) -> ir.DataType | None:
    """The element type that a node's attributes name."""
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.TENSOR:
            return attribute.as_tensor().dtype
        if attribute.name in ("to", "dtype") and attribute.type == ir.AttributeType.INT:
            return ir.DataType(attribute.as_int())
    return None


def _makes_complex_numbers(node: ir.Node) -> bool:
    return node.op_type in ("Complex", "Fourier") if is_marker(node) else stated_type(node) in PART_TYPES


def _links(node: ir.Node) -> Iterator[tuple[ir.Value | None, ir.Value]]:
    """Pairs in which the second value is complex if the first is."""
    if node.op_type == "If":
        for branch in bodies_of(node):
            yield from zip(branch.outputs, node.outputs, strict=True)
    elif node.op_type == "Loop":
        (body,) = bodies_of(node)
        yield from zip(node.inputs[2:], body.inputs[2:], strict=True)
        yield from zip(body.outputs[1:], body.inputs[2:], strict=False)
        yield from zip(body.inputs[2:], node.outputs, strict=False)
        yield from zip(body.outputs[1:], node.outputs, strict=True)
    elif node.op_type not in _REAL_RESULTS:
        yield from ((source, target) for source in node.inputs for target in node.outputs)
