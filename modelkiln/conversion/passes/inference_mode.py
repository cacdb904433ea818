"""Put a model that was exported in training mode into inference mode."""

import onnx_ir as ir

from modelkiln.contract.errors import listed
from modelkiln.conversion.core.graph_editor import set_inputs
from modelkiln.conversion.core.operators import computed_from, is_random, label

_LOSSES = {"SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"}
_TRAINING_DOMAINS = {"ai.onnx.training", "ai.onnx.preview.training"}


def to_inference(model: ir.Model, *, keep_outputs: bool) -> list[str]:
    """Returns what was changed."""
    graph, changes = model.graph, []
    nodes = list(graph.all_nodes())
    if dropouts := [node for node in nodes if node.op_type == "Dropout" and is_random(node)]:
        for node in dropouts:
            set_inputs(node, node.inputs[0])
        changes.append(f"Switched off dropout, which was in training mode: {listed(map(label, dropouts))}.")

    norms = [node for node in nodes if node.op_type == "BatchNormalization" and _is_training(node)]
    by_products = [value for node in norms for value in node.outputs[1:]]
    steps = [node for node in graph if node.op_type in _LOSSES or node.domain in _TRAINING_DOMAINS]
    of_training = computed_from(graph, [*by_products, *(value for node in steps for value in node.outputs)])
    if not keep_outputs and (dropped := [value for value in graph.outputs if value in of_training]):
        scores = [node.inputs[0] for node in steps if node.op_type in _LOSSES and node.inputs[0] is not None]
        graph.outputs[:] = [value for value in graph.outputs if value not in dropped] or list(dict.fromkeys(scores))
        changes.append(f"Left out outputs that only training needs: {listed(str(value.name) for value in dropped)}.")

    norms = [node for node in norms if not any(value.uses() or value.is_graph_output() for value in node.outputs[1:])]
    for node in norms:
        node.attributes.pop("training_mode", None)
        node.resize_outputs(1)
    if norms:
        changes.append(f"Made batch normalisation use its running statistics: {listed(map(label, norms))}.")
    return changes


def _is_training(norm: ir.Node) -> bool:
    return bool(norm.attributes.get_int("training_mode", 0)) or any(value.name for value in norm.outputs[1:])
