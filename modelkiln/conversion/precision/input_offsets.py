"""Find the nodes that may take a large offset off an input, as from readings of 51.5 ± 0.02.

Half precision rounds such inputs to a few values. Generated inputs lie elsewhere, so only samples can show that loss.
"""

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.operators import LAYERS, computed_from, constant, input_at

_SUMS = {"Add", "Sub", "Sum"}
_MAY_CANCEL = {
    *("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization"),
    *("MeanVarianceNormalization", "Scaler", "Cos", "Sin", *_SUMS),
}
_BIAS_POSITIONS = {"Conv": 2, "ConvTranspose": 2, "Gemm": 2, "GRU": 3, "LSTM": 3, "RNN": 3}
_LARGE_OFFSET = 8  # Beside results of about 1, rounding this takes up half of what a precision may lose.


def centring_nodes(model: ir.Model) -> set[ir.Node]:
    """The preprocessing up to its last sum or normalisation, and a first layer that has such a step folded into it."""
    graph = model.graph
    varying, raw, found = computed_from(graph, graph.inputs, by_value=True), set(graph.inputs), set[ir.Node]()
    for node in graph:
        data = node.inputs[:1] if node.op_type.startswith("Gather") else node.inputs
        operands = varying.intersection(data)
        if not operands or not operands <= raw:
            continue
        if node.op_type in LAYERS:
            found.update(each for each in (node, *node.successors()) if _offset_of(each) > _LARGE_OFFSET)
            continue
        raw.update(node.outputs)
        if node.op_type in _MAY_CANCEL:
            found.add(node)
    for node in reversed(graph):
        if node in found:
            found.update(node.predecessors())
    return found


def _offset_of(node: ir.Node) -> float:
    """The size of the largest constant that the node adds. A batch normalisation's is in standard deviations."""
    if node.op_type == "BatchNormalization":
        mean, variance = constant(node.inputs[3]), constant(node.inputs[4])
        epsilon = node.attributes.get_float("epsilon", 1e-5)
        terms = [] if mean is None or variance is None else [mean / np.sqrt(variance + epsilon)]
    elif node.op_type in _BIAS_POSITIONS:
        terms = [constant(input_at(node, _BIAS_POSITIONS[node.op_type]))]
    else:
        terms = [constant(value) for value in node.inputs if node.op_type in _SUMS]
    return max((float(np.abs(term).max(initial=0)) for term in terms if term is not None), default=0)
