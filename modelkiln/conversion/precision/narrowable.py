"""Find the nodes that may compute in float16 or bfloat16."""

import onnx_ir as ir

from modelkiln.conversion.core.operators import LAYERS, RECURRENT, bodies_of, computed_from
from modelkiln.conversion.passes.narrowing import FLOAT, narrow_inputs

# What leads to these stands for a whole number or a position, which rounding would change outright.
_NEED_EXACT_INPUTS = {"Ceil", "Equal", "Floor", "Mod", "OneHot", "Range", "Round"}
_NOT_BUILT_IN_BFLOAT16 = {
    *("BlackmanWindow", "ConvTranspose", "DeformConv", "GlobalLpPool", "GridSample", "HammingWindow", "HannWindow"),
    *("HardSwish", "LpNormalization", "LpPool", "MeanVarianceNormalization", "Mish", "RoiAlign", *RECURRENT),
}
_NEVER_NARROWED = {
    *("Cast", "CastLike", "DequantizeLinear", "QuantizeLinear", "Shape", "Size", *_NEED_EXACT_INPUTS),
    *("Celu", "STFT"),  # TensorRT builds these in float32 alone.
}


def narrowable(model: ir.Model, dtype: ir.DataType) -> list[ir.Node]:
    """The main graph's float32 nodes that compute from the inputs, and that ONNX defines for `dtype`."""
    from_inputs, exact = computed_from(model.graph, model.graph.inputs, by_value=True), _must_be_exact(model)
    return [
        node
        for node in model.graph
        if node.outputs[0] in from_inputs
        and node not in exact
        and node.op_type not in _NEVER_NARROWED
        and not (dtype == ir.DataType.BFLOAT16 and node.op_type in _NOT_BUILT_IN_BFLOAT16)
        and not bodies_of(node)
        and narrow_inputs(node, model, dtype)
    ]


def _must_be_exact(model: ir.Model) -> set[ir.Node]:
    exact: set[ir.Node] = set()
    for node in reversed(model.graph):
        is_to_integer = node.op_type == "Cast" and (node.outputs[0].dtype or FLOAT).is_integer()
        if node in exact or node.op_type in _NEED_EXACT_INPUTS or is_to_integer:
            producers = (value.producer() for value in node.inputs if value is not None and value.dtype == FLOAT)
            exact.update(producer for producer in producers if producer and producer.op_type not in LAYERS)
    return exact
