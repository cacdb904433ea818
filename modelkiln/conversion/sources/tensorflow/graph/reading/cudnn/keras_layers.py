"""What Keras writes around a cuDNN layer: an assertion on its mask, and its gates in the order of the GPU's library."""

from modelkiln.conversion.sources.tensorflow.graph.reading.cudnn import CUDNN_LAYERS
from modelkiln.conversion.sources.tensorflow.graph.structure.graph import Graph, Scope
from modelkiln.conversion.sources.tensorflow.graph.structure.nodes import (
    Node,
    control_inputs,
    data_inputs,
    edited,
    make_node,
    node_name,
    port,
)
from modelkiln.conversion.sources.tensorflow.graph.structure.splicing import scopes_with

# Attributes that mark a layer, so that the report speaks only of those which the outputs need.
HAD_MASK_ASSERTION, HAD_OTHER_GATE_ORDER = "_had_mask_assertion", "_had_other_gate_order"
_MASK_MESSAGE = b"right-padded sequences, while using cuDNN"
# The order in which Keras hands its gates to another library than cuDNN, and the one that makes cuDNN's of that.
_OTHER_ORDERS = {b"gru": ([0, 1, 2], [1, 0, 2]), b"lstm": ([0, 1, 3, 2], [0, 1, 3, 2])}


def adapt_keras_layers(graph: Graph) -> None:
    """Remove the assertions, which hardly a generated mask would pass, and put all gates in cuDNN's order."""
    for scope in scopes_with(graph, CUDNN_LAYERS, only_reached=True):
        assertions = [node for node in scope.nodes.values() if _is_mask_assertion(scope, node)]
        scope.nodes |= {node.name: make_node(node.name, "NoOp", control_inputs(node)) for node in assertions}
        for layer in [edited(node) for node in scope.nodes.values() if node.op == "CudnnRNNV3"]:
            if assertions and _source(scope, layer.input[4]).op == "Sum":  # Its lengths count a mask.
                layer.attr[HAD_MASK_ASSERTION].b = True
            if _reorder_gates(scope, layer):
                layer.attr[HAD_OTHER_GATE_ORDER].b = True
            scope.nodes[layer.name] = layer


def _source(scope: Scope, tensor: str) -> Node:
    """The node that makes a tensor. A function's argument has none, and gets an empty one."""
    return scope.nodes.get(node_name(tensor)) or make_node("", "")


def _is_mask_assertion(scope: Scope, node: Node) -> bool:
    shown = (_source(scope, tensor) for tensor in (data_inputs(node)[1:] if node.op == "Assert" else ()))
    return any(
        _MASK_MESSAGE in text for each in shown if each.op == "Const" for text in each.attr["value"].tensor.string_val
    )


def _reorder_gates(scope: Scope, layer: Node) -> bool:
    """Reorder the parameters, if Keras has joined them for ROCm or Metal, which use the same operator."""
    joined = _source(scope, layer.input[3])
    written, order = _OTHER_ORDERS.get(layer.attr["rnn_mode"].s, ([], []))
    if joined.op != "ConcatV2" or joined.attr["N"].i != 4 * len(written):
        return False
    if [_split_part(scope, tensor) for tensor in joined.input[: 2 * len(written)]] != written * 2:
        return False
    parts = [joined.input[group * len(order) + gate] for group in range(4) for gate in order]
    scope.nodes[joined.name] = edited(joined, [*parts, *joined.input[len(parts) :]])
    return True


def _split_part(scope: Scope, tensor: str) -> int | None:
    """Which part of a kernel a tensor is, if it is `reshape(transpose(split(kernel)[part]))`."""
    for operator in ("Reshape", "Transpose"):
        if (node := _source(scope, tensor)).op != operator:
            return None
        tensor = node.input[0]
    return port(tensor) if _source(scope, tensor).op == "Split" else None
