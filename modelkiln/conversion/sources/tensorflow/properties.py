"""What the check has to know about a frozen graph: how it rounds, and which tensors lie upstream of its outputs."""

import math
from collections import deque

import numpy as np
import tensorflow as tf

from modelkiln.conversion.core.original import Rounding, Upsampling
from modelkiln.conversion.core.runner import Intermediate
from modelkiln.conversion.sources.tensorflow.frozen import Frozen
from modelkiln.conversion.sources.tensorflow.graph.structure.bodies import with_bodies
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import Node, data_inputs, node_name, port, shape_of
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import (
    GATES,
    LAYERS,
    PASS_THROUGH,
    PLACEHOLDERS,
    SHAPE_ONLY,
    TRANSPOSED_CONVOLUTIONS,
)

_RESOLUTIONS = {tf.float16.as_datatype_enum: 2**-10, tf.bfloat16.as_datatype_enum: 2**-7}
_QUANTISERS = {
    *("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel"),
    *("QuantizeAndDequantize", "QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3", "QuantizeAndDequantizeV4"),
}
_DECISIONS = {
    *("ArgMax", "ArgMin", "Ceil", "CombinedNonMaxSuppression", "Floor", "Greater", "GreaterEqual", "Less", "LessEqual"),
    *("NonMaxSuppressionV2", "NonMaxSuppressionV3", "NonMaxSuppressionV4", "NonMaxSuppressionV5", "Rint", "Round"),
    *("Sign", "TopKV2"),
}
_SQUASHES = {"ClipByValue", "Exp", "Log", "Maximum", "Minimum", "Relu", "Relu6", "Sigmoid", "Softmax", "Sqrt", "Tanh"}
# They repeat another tensor, hold no data, or sit inside a pattern that the exporter has to see whole.
_NOT_WORTH_EXPOSING = {
    *("Placeholder", "IdentityN", *PASS_THROUGH),
    *("TensorArrayV3", "TensorArrayScatterV3", "TensorArraySizeV3", "TensorArrayWriteV3", "Exit", "SpaceToBatchND"),
}
_COMPARISONS = {
    *("ClipByValue", "Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "LowerBound", "Maximum", "Minimum"),
    *("NotEqual", "UpperBound"),
}
_ANY_BITS = 32  # Where the number is not known, so that it widens no tolerance.
_MAX_COMPARED = 8  # Distinct values in one operand. One with more is a weight.
_MAX_DECISIONS = 32
_MAX_SQUASHES = 4


def rounding_of(frozen: Frozen) -> Rounding:
    graph = frozen.graph
    from_inputs = _varying(frozen)
    computing = [inner for node in graph if node.name in from_inputs for inner in graph.within(node)]
    steps = {name: _step(graph, tensor) for name, tensor in frozen.outputs.items()}
    return Rounding(
        max((_resolution(graph, node) for node in computing), default=0),
        {name: step for name, step in steps.items() if step},
    )


def compared_constants(frozen: Frozen) -> list[float]:
    """The numbers that tensors made from the inputs are compared with or clamped to. NaN stands for a test for it."""
    found: list[float] = []
    for graph in with_bodies(frozen.graph):
        from_inputs = graph.descendants((node.name for node in graph if node.op in PLACEHOLDERS), by_value=True)
        for node in (node for node in graph.ordered() if node.name in from_inputs):
            if node.op in ("IsFinite", "IsNan"):
                found.append(math.nan)
            elif node.op == "Bucketize":
                found += node.attr["boundaries"].list.f[:_MAX_COMPARED]
            elif node.op in _COMPARISONS:
                constants = (graph.constant(graph.origin(name, {"Cast", *GATES})) for name in data_inputs(node))
                numbers = (np.unique(each) for each in constants if each is not None and each.dtype.kind in "fiu")
                found += [float(value) for values in numbers if values.size <= _MAX_COMPARED for value in values]
    return list(dict.fromkeys(found))


def output_shape_inputs(frozen: Frozen) -> dict[str, Upsampling]:
    """The inputs that give a transposed convolution its output shape, and how that follows from the image's."""
    graph, names, found = frozen.graph, {node: name for name, node in frozen.inputs.items()}, {}
    for node in (node for node in graph if node.op in TRANSPOSED_CONVOLUTIONS):
        shape, kernel = (graph.producer(graph.origin(tensor, {"Cast"})) for tensor in data_inputs(node)[:2])
        if shape.name not in names or kernel.op not in ("Const", *PLACEHOLDERS):
            continue
        *window, channels, _ = (
            shape_of(kernel.attr["value"].tensor.tensor_shape if kernel.op == "Const" else kernel.attr["shape"].shape)
        ) or (None, None)
        if isinstance(channels, int) and not node.attr["data_format"].s.startswith(b"NC"):
            strides, is_valid = node.attr["strides"].list.i[1:-1], node.attr["padding"].s == b"VALID"
            rims = [max(int(size or 0) - stride, 0) * is_valid for size, stride in zip(window, strides, strict=True)]
            found[names[shape.name]] = Upsampling([1, *strides, 0], [0, *rims, channels])
    return found


def exposable_tensors(frozen: Frozen) -> dict[str, str]:
    """Numeric tensors that depend on the inputs and lie outside loops and branches, in order, with their operator."""
    graph = frozen.graph
    names = (_varying(frozen) & graph.top_level()) - frozen.rewritten
    used = {tensor for node in graph for tensor in data_inputs(node)} | set(frozen.outputs.values())
    order = {node.name: position for position, node in enumerate(graph.ordered())}
    return {
        tensor: graph.producer(tensor).op
        for tensor in sorted(used, key=lambda tensor: (order[node_name(tensor)], port(tensor)))
        if node_name(tensor) in names
        and graph.producer(tensor).op not in _NOT_WORTH_EXPOSING
        and _is_real(graph, tensor, or_whole=True)
    }


def _varying(frozen: Frozen) -> set[str]:
    """The nodes whose values depend on the inputs or on the state."""
    return frozen.graph.descendants(frozen.with_state_as_ends().inputs.values(), by_value=True)


def _is_real(graph: Graph, tensor: str, *, or_whole: bool = False) -> bool:
    dtype = tf.as_dtype(graph.dtype(tensor) or tf.resource)
    return bool(dtype.is_floating or (or_whole and (dtype.is_integer or dtype.is_bool)))


def _bits(graph: Graph, quantiser: Node) -> int:
    if quantiser.op == "QuantizeV2":
        return 8 * int(tf.as_dtype(quantiser.attr["T"].type).size)
    if quantiser.op != "QuantizeAndDequantizeV3":
        return int(quantiser.attr["num_bits"].i)
    is_in_a_body = graph.nodes.get(quantiser.name) != quantiser
    bits = None if is_in_a_body else graph.constant(quantiser.input[3])
    return _ANY_BITS if bits is None else int(bits)


def _resolution(graph: Graph, node: Node) -> float:
    if node.op in _QUANTISERS or node.op == "QuantizeV2":
        return 2.0 ** -(_bits(graph, node) + 1)  # Half a step of its range.
    return _RESOLUTIONS.get(node.attr["T"].type, 0) if "T" in node.attr and node.op not in PASS_THROUGH else 0


def _step(graph: Graph, output: str) -> float | None:
    node = graph.producer(graph.origin(output, {"Reshape", "Squeeze", "Transpose"}))
    if node.op not in _QUANTISERS:
        return None
    stated = [node.attr[name].f for name in ("min", "max", "input_min", "input_max") if name in node.attr]
    low, high = [graph.constant(name) for name in data_inputs(node)[1:3]] or stated or (None, None)
    return None if low is None or high is None else float(np.max(high - low) / max(2 ** _bits(graph, node) - 2, 1))


def upstream_tensors(graph: Graph, output: str, exposable: dict[str, str]) -> list[Intermediate]:
    """What each ranking, threshold or squashing activation takes in, between the last layers and an output."""
    decisions: dict[str, None] = {}
    squashed: dict[str, None] = {}
    pending, seen = deque([graph.origin(output)]), set()
    while pending:
        tensor = pending.popleft()
        node = graph.producer(tensor)
        if node.name in seen or node.op in SHAPE_ONLY:
            continue
        seen.add(node.name)
        if any(inner.op in LAYERS for inner in graph.within(node)):
            if not squashed and not decisions and tensor != graph.origin(output) and _passes_control_flow(graph, seen):
                squashed |= dict.fromkeys([tensor] if tensor in exposable else [])
            continue
        inputs = [graph.origin(name) for name in data_inputs(node)]
        taken = dict.fromkeys(name for name in inputs if name in exposable and _is_real(graph, name))
        if node.op in _DECISIONS or (node.op == "Cast" and not _is_real(graph, f"{node.name}:0")):
            decisions |= taken
        elif node.op in _SQUASHES and len(taken) == 1:
            squashed |= taken
        pending += inputs
    deciding = set(list(decisions)[:_MAX_DECISIONS])
    chosen = deciding | set(list(squashed)[:_MAX_SQUASHES])
    return [Intermediate(name, name in deciding) for name in exposable if name in chosen]


def _passes_control_flow(graph: Graph, names: set[str]) -> bool:
    return any(graph.nodes[name].op == "Merge" or graph.reached([graph.nodes[name]]) for name in names)
