"""List every operator that cannot be exported, before the exporter can crash on one."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import tensorflow as tf
from tf2onnx import constants, handler, onnx_opset  # noqa: F401  Importing onnx_opset registers the handlers.

from modelkiln.contract.errors import ModelkilnError, listed
from modelkiln.contract.options import DEFAULT_OPSET
from modelkiln.conversion.sources.tensorflow.exporter import signals
from modelkiln.conversion.sources.tensorflow.exporter.repairs import HANDLERS, arrays
from modelkiln.conversion.sources.tensorflow.frozen import Frozen
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, reach
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import data_inputs, definition, node_name
from modelkiln.conversion.sources.tensorflow.graph.structure.operators import LAYERS, RANDOM

NEWEST_OPSET = max(constants.OPSET_TO_IR_VERSION)
# These have no handler, but vanish when tf2onnx rewrites the loop or branch around them.
_REWRITTEN = {"Enter", "Exit", "LoopCond", "Merge", "NextIteration", "Switch", "Assert", *arrays.OPERATORS}

CutName = Callable[[str], str | None]


def _exportable(opset: int) -> set[str]:
    return {*handler.tf_op.create_mapping(min(opset, NEWEST_OPSET), None), *HANDLERS, *_REWRITTEN, *signals.OPERATORS}


def choose_opset(frozen: Frozen, asked: int | None, cut_name: CutName) -> int:
    graph, inputs = frozen.graph, list(frozen.inputs.values())
    first = asked or DEFAULT_OPSET
    opsets = range(first, max(first, NEWEST_OPSET) + 1)
    enough = next((opset for opset in opsets if not _lacking(graph, inputs, _exportable(opset))), None)
    if enough is None:
        raise _refusal(graph, inputs, list(frozen.outputs.values()), _exportable(NEWEST_OPSET), cut_name)
    if asked and enough != asked:
        operators = sorted({operator for _, operator, _ in _lacking(graph, inputs, _exportable(asked))})
        message = f"Opset {asked} is too old for {listed(operators)}."
        hint = f"Ask for opset {enough} or later, or leave `opset` out."
        raise ModelkilnError("invalid_options", message, hint, suggested_options=[{"opset": enough}])
    return enough


def refuse_unknown(graph: Graph, inputs: Collection[str], outputs: Collection[str]) -> None:
    """Refuse operators that TensorFlow itself lacks, which would stop the original from loading."""
    unknown = {node.op for node in graph.all_nodes() if definition(node.op) is None} - graph.functions.keys()
    if unknown:
        exportable = _exportable(NEWEST_OPSET) - unknown | {"ReadVariableOp", "ResourceGather", "RefEnter", "RefSwitch"}
        raise _refusal(graph, inputs, outputs, exportable, lambda tensor: tensor)


def _lacking(graph: Graph, inputs: Collection[str], exportable: set[str]) -> list[tuple[str, str, str]]:
    """The top-level node, the operator and its place. What depends only on constants is folded, so it is fine."""
    sources = [node.name for node in graph if node.op in RANDOM or definition(node.op) is None]
    live = graph.descendants([*inputs, *sources])
    return [
        (node.name, inner.op, node.name if inner is node else f"{inner.name} in the body of {node.name}")
        for node in graph.ordered()
        if node.name in live
        for inner in graph.within(node)
        if inner.op not in exportable
    ]


def _refusal(
    graph: Graph, inputs: Collection[str], outputs: Collection[str], exportable: set[str], cut_name: CutName
) -> ModelkilnError:
    lacking = _lacking(graph, inputs, exportable)
    places = defaultdict(list)
    for _, operator, place in lacking:
        places[operator].append(place)
    cut = _cut_around(graph, {name for name, _, _ in lacking}, inputs, outputs, cut_name)
    advice = " and ".join(f"`{key}` {listed(names)}" for key, names in cut.items())
    return ModelkilnError(
        "unsupported_op",
        "These operators cannot be converted to ONNX: "
        + "; ".join(f"{operator} (at {listed(where, limit=3)})" for operator, where in places.items())
        + ".",
        f"Cut them off with {advice}, and do that part outside the model."
        if cut
        else "Replace them in the model's code, or convert the parts around them with `inputs` and `outputs`.",
        operators=places,
        suggested_options=[cut] if cut else [],
    )


def _cut_around(
    graph: Graph, nodes: set[str], inputs: Collection[str], outputs: Collection[str], cut_name: CutName
) -> dict[str, Any]:
    """Options that leave out what comes before the first layer, and everything from the others on."""
    from_inputs, top_level = graph.descendants(inputs, by_value=True), graph.top_level()
    after_a_layer = graph.descendants(name for name in from_inputs if graph.nodes[name].op in LAYERS)
    front = graph.ancestors(nodes - after_a_layer) if after_a_layer else set()

    def can_end_at(tensor: str) -> bool:
        is_named = node_name(tensor) in inputs or cut_name(tensor) is not None
        return node_name(tensor) in top_level and graph.dtype(tensor) != tf.variant and is_named

    def inseparable_inputs(name: str) -> Iterable[str]:
        tensors = (tensor for tensor in data_inputs(graph.nodes[name]) if node_name(tensor) in from_inputs)
        return (node_name(tensor) for tensor in tensors if not can_end_at(tensor))

    back = graph.descendants(reach(graph.descendants(nodes - front), inseparable_inputs))
    edges = [
        (tensor, node.name)
        for node in graph.ordered()
        for tensor in data_inputs(node)
        if node_name(tensor) in from_inputs
    ]
    new_inputs = [tensor for tensor, user in edges if node_name(tensor) in front and user not in front | back]
    new_outputs = [tensor for tensor, user in edges if user in back and node_name(tensor) not in back | set(inputs)]
    if back:
        new_outputs += [tensor for tensor in outputs if node_name(tensor) not in back]
    cut = {
        key: list(dict.fromkeys(map(cut_name, tensors)))
        for key, tensors in (("inputs", new_inputs), ("outputs", new_outputs))
        if tensors
    }
    is_complete = (new_outputs or not back) and all(None not in names for names in cut.values())
    return cut if is_complete else {}
