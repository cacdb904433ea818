"""What the check has to know about an ONNX graph: how it rounds, and which tensors lie upstream of its outputs."""

from collections import deque
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from modelkiln.conversion.core.operators import DECISIONS, LAYERS, computed_from, constant
from modelkiln.conversion.core.original import EIGHT_BIT_RESOLUTION, Rounding
from modelkiln.conversion.core.runner import Intermediate

_RESOLUTIONS = {ir.DataType.FLOAT16: 2**-10, ir.DataType.BFLOAT16: 2**-7}
_QUANTISERS = {"QuantizeLinear", "DynamicQuantizeLinear"}
_SQUASHES = {"Clip", "Exp", "HardSigmoid", "Log", "Relu", "Sigmoid", "Softmax", "Sqrt", "Tanh"}
_MOVES = {"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_MAX_DECISIONS = 32
_MAX_SQUASHES = 4


def rounding_of(model: ir.Model) -> Rounding:
    steps, resolution = {str(value.name): _step(value) for value in model.graph.outputs}, _resolution_of(model)
    quantised = (
        str(value.name) for value in model.graph.inputs if value.dtype in (ir.DataType.INT8, ir.DataType.UINT8)
    )
    return Rounding(
        resolution,
        {name: step for name, step in steps.items() if step},
        frozenset(quantised) if resolution == EIGHT_BIT_RESOLUTION else None,
    )


def exposable_tensors(model: ir.Model, inputs: Collection[str]) -> list[ir.Value]:
    """Numeric tensors of the main graph that depend on these inputs, in order."""
    from_inputs = computed_from(
        model.graph, (value for value in model.graph.inputs if value.name in inputs), by_value=True
    )
    results = (value for node in model.graph for value in node.outputs if value in from_inputs and value.name)
    return [value for value in results if isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING]


def _resolution_of(model: ir.Model) -> float:
    from_inputs = computed_from(model.graph, model.graph.inputs, by_value=True)
    computing = [node for node in model.graph if node.outputs[0] in from_inputs]
    if any(node.op_type in _QUANTISERS for node in computing):
        return EIGHT_BIT_RESOLUTION
    return max((_RESOLUTIONS.get(node.outputs[0].dtype or ir.DataType.FLOAT, 0) for node in computing), default=0)


def _step(output: ir.Value | None) -> float:
    while output is not None and (node := output.producer()):
        if node.op_type == "QuantizeLinear":
            return 1
        if node.op_type == "DequantizeLinear" and (scale := constant(node.inputs[1])) is not None:
            return float(np.max(scale))
        output = node.inputs[0] if node.op_type in _MOVES else None
    return 0


def upstream_tensors(output: ir.Value, exposable: list[ir.Value]) -> list[Intermediate]:
    """What each ranking, threshold or squashing activation takes in, between the last layers and an output."""
    real = {value for value in exposable if value.dtype and value.dtype.is_floating_point()}
    decisions: dict[ir.Value, None] = {}
    squashed: dict[ir.Value, None] = {}
    pending, seen = deque([output]), set()
    while pending:
        node = pending.popleft().producer()
        if node is None or node in seen or node.op_type in ("Shape", "Size", *LAYERS):
            continue
        seen.add(node)
        taken = dict.fromkeys(value for value in node.inputs if value is not None and value in real)
        if node.op_type in DECISIONS or (node.op_type == "Cast" and node.outputs[0] not in real):
            decisions |= taken
        elif node.op_type in _SQUASHES:
            squashed |= taken
        pending += (value for value in node.inputs if value is not None)
    deciding = set(list(decisions)[:_MAX_DECISIONS])
    chosen = deciding | set(list(squashed)[:_MAX_SQUASHES])
    return [Intermediate(str(value.name), value in deciding) for value in exposable if value in chosen]
