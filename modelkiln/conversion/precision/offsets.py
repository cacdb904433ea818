"""Find the nodes that may hold values with a large offset, such as readings of 51.5 ± 0.02.

Half precision rounds those to a few steps. Generated inputs lie elsewhere, so only samples can show that loss.
"""

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.operators import LAYERS, computed_from, constant, input_at
from modelkiln.conversion.core.tensors import Array

_SUMS = {"Add", "Sub", "Sum"}
_MAY_CANCEL = {
    *("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization"),
    *("MeanVarianceNormalization", "Scaler", "Cos", "Sin", *_SUMS),
}
_BIAS_POSITIONS = {"Conv": 2, "ConvTranspose": 2, "Gemm": 2, "GRU": 3, "LSTM": 3, "RNN": 3}
_LARGE_OFFSET = 8  # Beside results of about 1, rounding this takes up half of what a precision may lose.


def nodes_with_offsets(model: ir.Model) -> set[ir.Node]:
    """The nodes up to where an offset may be taken off the inputs, and from where one may be added to the outputs."""
    graph = model.graph
    varying, raw = computed_from(graph, graph.inputs, by_value=True), set(graph.inputs)
    preprocessing, first_layers = list[ir.Node](), list[ir.Node]()
    for node in graph:
        operands = varying.intersection(node.inputs[:1] if node.op_type.startswith("Gather") else node.inputs)
        if operands and operands <= raw:
            (first_layers if node.op_type in LAYERS else preprocessing).append(node)
            raw.update(() if node.op_type in LAYERS else node.outputs)

    found = {node for node in preprocessing if node.op_type in _MAY_CANCEL}
    # A normalisation may have been folded into the first layer.
    for layer in first_layers:
        if folded := [node for node in (layer, *layer.successors()) if _offset_of(node) > _LARGE_OFFSET]:
            found.update([layer, *folded])
    found |= _restoring_nodes(graph, raw)
    for node in reversed(preprocessing):
        if not found.isdisjoint(node.successors()):
            found.add(node)
    return found


def _restoring_nodes(graph: ir.Graph, raw: set[ir.Value]) -> set[ir.Node]:
    """The postprocessing from where it adds an input, as a correction does, or a large constant."""
    before_a_layer: set[ir.Node] = set()
    for node in reversed(graph):
        if node.op_type in LAYERS or not before_a_layer.isdisjoint(node.successors()):
            before_a_layer.add(node)
    found: set[ir.Node] = set()
    for node in (node for node in graph if node not in before_a_layer):
        restores = node.op_type in _SUMS and (not raw.isdisjoint(node.inputs) or _offset_of(node) > _LARGE_OFFSET)
        if restores or not found.isdisjoint(node.predecessors()):
            found.add(node)
    return found


def _offset_of(node: ir.Node) -> float:
    """The size of the largest constant that the node adds. A batch normalisation's is in standard deviations."""
    terms: list[Array | None]
    if node.op_type == "BatchNormalization":
        mean, variance = constant(node.inputs[3]), constant(node.inputs[4])
        epsilon = node.attributes.get_float("epsilon", 1e-5)
        terms = [] if mean is None or variance is None else [mean / np.sqrt(variance + epsilon)]
    elif node.op_type in _BIAS_POSITIONS:
        terms = [constant(input_at(node, _BIAS_POSITIONS[node.op_type]))]
    else:
        terms = [constant(value) for value in node.inputs if node.op_type in _SUMS]
    return max((float(np.abs(term).max(initial=0)) for term in terms if term is not None), default=0)
